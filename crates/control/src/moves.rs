//! The control topic's part in an export and an import that keep cursors: copying its records, and the
//! status of the import and of the last backup.

use std::{
    collections::BTreeMap,
    sync::{LazyLock, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::try_join_all;
use prometheus::{IntGauge, register_int_gauge};
use scrollgate_log::{
    NotCaughtUp, Record,
    format::{ExportId, MAX_IMPORTED_POSITION, VERSION, from_json_record},
};
use scrollgate_protocol::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Collection, Control, Error, LoadingMark, state::ControlRecord};

/// How many records an import appends at once.
const IMPORT_BATCH: usize = 1_000;
/// The starts of the record keys whose tombstones an export carries.
const TOMBSTONE_PREFIXES: [&str; 3] = ["key/", "endpoint/", "partner/key/"];

pub static LAST_BACKUP: LazyLock<IntGauge> = LazyLock::new(|| {
    let help = "When the last full export that was saved began, or 0 if there has been none.";
    register_int_gauge!("scrollgate_backup_timestamp_seconds", help).expect("the name is unique")
});

static BACKUP_MAX_AGE: LazyLock<IntGauge> = LazyLock::new(|| {
    let help = "The value of --backup-max-age, or 0 if it is not set.";
    register_int_gauge!("scrollgate_backup_max_age_seconds", help).expect("the name is unique")
});

/// Registers the metrics from which an alert can tell that the last backup is too old.
pub fn register_backup_metrics(max_age: Option<Duration>) {
    LazyLock::force(&LAST_BACKUP);
    BACKUP_MAX_AGE.set(max_age.map_or(0, |age| age.as_secs().try_into().unwrap_or(i64::MAX)));
}

/// How far the deployment has got with an import. This is a stored format of level 2.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImportStatus {
    /// The highest revision applies, so that a late record cannot undo a newer one.
    pub revision: u64,
    /// The latest file whose import has begun. A file without cursors has no id.
    pub export: Option<ExportId>,
    pub phase: ImportPhase,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ImportPhase {
    #[default]
    NotStarted,
    Loading,
    /// The file has been loaded and verified, and another one is to follow.
    Waiting,
    Complete,
}

/// Returns whether an export of recent changes needs this record of the control topic.
/// [`Control::export_records`] supplies the collections.
pub fn is_exported_change(record: &Record) -> bool {
    use ControlRecord::{Endpoint, Key, Partner, PortalSigningKey, Revocation};
    match record.value {
        None => is_exported_tombstone(record),
        Some(_) => matches!(
            from_json_record::<ControlRecord>(record),
            Ok(Key(_) | Revocation { .. } | Endpoint(_) | Partner(_) | PortalSigningKey(_))
        ),
    }
}

fn is_exported_tombstone(record: &Record) -> bool {
    TOMBSTONE_PREFIXES.iter().any(|prefix| record.key.starts_with(prefix.as_bytes()))
}

impl crate::AncestorLane {
    pub fn into_record(self) -> Record {
        ControlRecord::Ancestor(self.into()).to_record()
    }
}

impl Control {
    /// Makes [`Self::awaits_import`] true even before an import has begun.
    pub fn expect_import(&self) {
        self.expects_import.store(true, Relaxed);
    }

    pub fn expects_import(&self) -> bool {
        self.expects_import.load(Relaxed)
    }

    /// Returns whether this node must neither serve tenants nor accept changes yet.
    pub fn awaits_import(&self) -> bool {
        let phase = self.copy.read().state.collections.import.phase;
        match phase {
            ImportPhase::NotStarted => self.expects_import(),
            ImportPhase::Loading | ImportPhase::Waiting => true,
            ImportPhase::Complete => false,
        }
    }

    /// Stores the import's status, and waits until the local copy has it.
    pub async fn set_import_status(
        &self,
        export: Option<ExportId>,
        phase: ImportPhase,
    ) -> Result<(), Error> {
        self.require_level(2).await?;
        self.catch_up().await?;
        let revision = self.catalog().import.revision + 1;
        let record = ControlRecord::Import(ImportStatus { revision, export, phase });
        self.append_unchecked(record.to_record()).await?;
        Ok(self.catch_up().await?)
    }

    /// Records that a full export, which began at `time`, has been saved.
    pub async fn record_backup(&self, time: Timestamp) -> Result<(), Error> {
        self.require_level(2).await?;
        self.append(ControlRecord::Backup { time }.to_record()).await
    }

    /// Returns the age of the last full export that was saved, if there is one.
    pub fn backup_age(&self) -> Option<Duration> {
        self.copy.read().state.last_backup.map(|time| Timestamp::now().since(time))
    }

    /// Returns whether `--backup-max-age` is set, and no backup is that recent.
    pub fn is_backup_overdue(&self) -> bool {
        let max_age = Duration::from_secs(BACKUP_MAX_AGE.get().cast_unsigned());
        !max_age.is_zero() && self.backup_age().is_none_or(|age| age > max_age)
    }

    /// Returns the records that another deployment needs in order to have this one's collections and
    /// ancestors. With `has_credentials`, they also add up to its keys and hint endpoints.
    ///
    /// A collection is exported as loading if it has been loading at any moment since `mark`.
    pub fn export_records(
        &self,
        has_credentials: bool,
        mark: &LoadingMark,
    ) -> Result<impl Iterator<Item = Record> + use<>, NotCaughtUp> {
        let copy = self.copy.read();
        let (state, loaded) = (copy.trusted()?, copy.loaded_since(mark)?);
        let mut records =
            if has_credentials { state.to_records() } else { state.catalog_records() };
        records.retain(|it| !matches!(it, ControlRecord::Import(_) | ControlRecord::Backup { .. }));
        for record in &mut records {
            if let ControlRecord::Collection(it) = record {
                it.loading = !loaded.contains(&(it.name.clone(), it.incarnation));
            }
        }
        Ok(records.into_iter().map(|record| record.to_record()))
    }

    /// Appends records from an export. Repeating the call has no further effect.
    pub async fn import_records(&self, records: Vec<Record>) -> Result<(), Error> {
        // The parser's message could quote a secret.
        let invalid = || Error::Invalid("the export has an invalid control record".into());
        self.catch_up().await?;
        // Only the last record of each key is needed, so the order of the appends does not matter.
        let mut latest = BTreeMap::new();
        for record in records {
            if record.value.is_none() {
                if !is_exported_tombstone(&record) {
                    return Err(invalid());
                }
                latest.insert(record.key.clone(), record);
                continue;
            }
            let decoded: ControlRecord = from_json_record(&record).map_err(|_| invalid())?;
            match &decoded {
                ControlRecord::Import(_) | ControlRecord::Backup { .. } => return Err(invalid()),
                ControlRecord::Ancestor(it)
                    if it.lane >= it.lanes.get() || it.position > MAX_IMPORTED_POSITION =>
                {
                    return Err(invalid());
                }
                ControlRecord::Collection(it) if it.incarnation == 0 => return Err(invalid()),
                ControlRecord::Collection(collection) => self.import_collection(collection).await?,
                ControlRecord::Removal { name, incarnation, .. } => {
                    // The topic gets a record for each feed, which keeps old account cursors expired.
                    if !self.catalog().is_removed(name, *incarnation) {
                        self.log.set_history(name, Duration::ZERO).await?;
                    }
                    self.append(decoded.to_record()).await?;
                }
                _ => {
                    let record = decoded.to_record();
                    latest.insert(record.key.clone(), record);
                }
            }
        }
        for batch in Vec::from_iter(latest.into_values()).chunks(IMPORT_BATCH) {
            try_join_all(batch.iter().map(|record| self.append_unchecked(record.clone()))).await?;
        }
        Ok(self.catch_up().await?)
    }

    /// Stores a collection exactly as it was exported. Its incarnation, and the counts of changes to its
    /// visibility, are part of its feeds' keys and of account cursors.
    async fn import_collection(&self, collection: &Collection) -> Result<(), Error> {
        let Collection { name, incarnation, history, .. } = collection;
        let _guard = self.collection_change_lock.lock().await;
        let is_stored = || self.catalog().get(name).is_some_and(|stored| **stored == *collection);
        if is_stored() {
            return Ok(());
        }
        if self.catalog().is_removed(name, *incarnation) {
            return Err(Error::Invalid(format!(
                "a collection named {name} has been removed here; import into a new deployment"
            )));
        }
        self.log.set_history(name, history.duration()).await?;
        let record = self.copy.read().state.replace_settings(collection.clone()).to_record(VERSION);
        self.append_unchecked(record).await?;
        self.catch_up().await?;
        if is_stored() { Ok(()) } else { Err(Error::Contended) }
    }
}

#[cfg(test)]
mod tests {
    use scrollgate_log::format::SequenceGap;

    use super::*;

    #[test]
    fn stored_format() {
        let ancestor = crate::AncestorLane {
            depth: 0,
            lanes: 4.try_into().unwrap(),
            lane: 3,
            position: 9,
            generation: 5,
            gaps: vec![SequenceGap { after: 0, up_to: 7, survivors: [].into() }],
            lost_at: [("users".parse().unwrap(), 8)].into(),
        };
        let status = ImportStatus { revision: 2, export: Some(6), phase: ImportPhase::Waiting };
        let records = [
            ControlRecord::Ancestor(ancestor.into()),
            ControlRecord::Import(status),
            ControlRecord::Backup { time: Timestamp(1000) },
        ];
        let stored = records.map(|original| {
            let record = original.to_record();
            assert!(from_json_record::<ControlRecord>(&record).unwrap() == original);
            let Record { key, value, header } = record;
            let [key, value] =
                [key, value.unwrap()].map(|it| String::from_utf8(it.into()).unwrap());
            format!("{} {key} {value}", header[0])
        });
        insta::assert_snapshot!(stored.join("\n"), @r#"
        2 ancestor/0/3/9 {"kind":"ancestor","depth":0,"lanes":4,"lane":3,"position":9,"generation":5,"gaps":[{"after":0,"up_to":7,"survivors":{}}],"lost_at":{"users":8}}
        2 import/2 {"kind":"import","revision":2,"export":6,"phase":"waiting"}
        2 backup {"kind":"backup","time":"1970-01-01T00:00:01.000Z"}
        "#);
    }
}
