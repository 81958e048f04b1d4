//! `POST /admin/restore/lines`, which passes a part of an export file to the lanes and topics of this
//! deployment.

use std::{collections::BTreeMap, ops::ControlFlow, sync::Arc};

use axum::{extract::State, http::StatusCode};
use futures_util::future::try_join_all;
use scrollgate_control::{
    EndpointId,
    backup::{
        JsonLine,
        with_cursors::{FeedHeader, Line, RecordTopic, read_change},
    },
};
use scrollgate_log::{
    Entry, Lane, Log, Partition, Record, Topic,
    format::{
        EventRecord, Horizon, ImportStep, ImportedFeed, MAX_IMPORTED_POSITION, encoded_json_record,
    },
    inspect, lane_of, lane_of_part,
};
use scrollgate_protocol::{Feed, Tally, limits::MIB};
use scrollgate_web::{BodyReader, Code, Problem, Query};
use serde::Deserialize;
use tokio::sync::mpsc;
use utoipa::{IntoParams, ToSchema};

use super::{WRITER_TIMEOUT, check_is_current};
use crate::{Gateway, access::Admin};

/// The longest line is that of a partner key with the most tenants, at just over 5 MB. A request's feeds
/// become one inbox record for each lane, so the limit must also stay below that of a record.
pub const MAX_BODY_BYTES: usize = 6 * MIB;
/// How many records are appended at once.
const APPEND_BATCH: usize = 1_000;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LinesParameters {
    /// The `id` of the file's first line.
    id: u64,
}

/// Up to 6 MiB of whole lines from an export file.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
struct ExportLines(Vec<u8>);

impl ExportLines {
    async fn read(mut reader: BodyReader) -> Result<Self, Problem> {
        let mut body = Vec::new();
        while let Some(chunk) = reader.next().await? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_BODY_BYTES {
                reader.discard();
                return Err(Code::TooLarge.because("the body is over the limit of 6 MiB"));
            }
        }
        Ok(Self(body))
    }
}

/// Load a part of an export
///
/// `scrollgate import` calls this route between the steps `begin` and `finish` of `/admin/restore`. It
/// sends the file's control records first, and then the other lines in order. A part that starts within a
/// feed repeats that feed's `feed` line.
#[utoipa::path(
    post, path = "/admin/restore/lines", tag = "admin", security(("admin_token" = [])),
    params(LinesParameters),
    request_body(content = inline(ExportLines), content_type = "application/octet-stream"),
    responses((status = 204, description = "The lines are durable.")),
)]
pub async fn restore_lines(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Query(LinesParameters { id }): Query<LinesParameters>,
    reader: BodyReader,
) -> Result<StatusCode, Problem> {
    let ExportLines(body) = ExportLines::read(reader).await?;
    gateway.control.catch_up().await?;
    check_is_current(id, gateway.control.catalog().import)?;
    let lanes = gateway.view.lanes();
    let parsed = tokio::task::spawn_blocking(move || ImportPart::parse(&body, lanes));
    let ImportPart { resets_sources, control, mut records, feeds } =
        parsed.await.expect("parsing does not panic")?;

    if !control.is_empty() {
        gateway.control.import_records(control).await?;
    }
    let log = &gateway.services.log;
    if resets_sources {
        reset_sources(&**log).await?;
    }
    if gateway.consumers.is_none() {
        records.retain(|(partition, _), _| partition.topic != Topic::Consumers);
    }
    let records = Vec::from_iter(records);
    for batch in records.chunks(APPEND_BATCH) {
        let mut appends = Vec::new();
        for ((partition, _), record) in batch {
            appends.push(log.append(partition, record.clone()));
        }
        try_join_all(appends).await?;
    }

    let catalog = gateway.control.catalog();
    let unknown =
        feeds.values().flatten().find(|it| !catalog.knows(&it.feed.collection, it.incarnation));
    if let Some(name) = unknown.map(|it| it.feed.collection.clone()) {
        return Err(Code::InvalidRequest.because(format_args!("the collection {name} is missing")));
    }
    let mut sends = Vec::new();
    for (lane, feeds) in feeds {
        let gateway = &gateway;
        sends.push(async move {
            let offset = gateway.append_step(lane, id, ImportStep::Feeds(feeds)).await?;
            // This keeps the inbox short. The import's last step waits for the other shards' lanes.
            if gateway.view.reads_commits_of(lane) {
                gateway.services.inbox.wait_until_decided(lane, offset, WRITER_TIMEOUT).await?;
            }
            Ok::<_, Problem>(())
        });
    }
    try_join_all(sends).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Deletes the state entries of all sources.
async fn reset_sources(log: &dyn Log) -> Result<(), Problem> {
    // The thread only reads, so a cancelled request cannot delete what its retry has written.
    let (sender, mut receiver) = mpsc::channel(APPEND_BATCH);
    let read_only = log.read_only();
    let scan = tokio::task::spawn_blocking(move || {
        let partitions = Topic::State.partitions(read_only.lanes());
        let ranges = inspect::readable_ranges(&*read_only, partitions)?;
        inspect::scan(&*read_only, ranges, |Entry { partition, record, .. }| {
            let is_entry = record.value.is_some() && record.key.starts_with(b"source/");
            if is_entry && sender.blocking_send((partition, record.key)).is_err() {
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        })
    });
    let mut batch = Vec::new();
    while receiver.recv_many(&mut batch, APPEND_BATCH).await > 0 {
        let mut appends = Vec::new();
        for (partition, key) in &batch {
            appends.push(log.append(partition, Record::tombstone(key.clone())));
        }
        try_join_all(appends).await?;
        batch.clear();
    }
    scan.await.expect("reading the log does not panic")?;
    Ok(())
}

/// Returns the partition that a record with this key belongs in, or `None` if an import does not bring it.
pub fn lane_of_record(topic: RecordTopic, key: &str, lanes: Lane) -> Option<Lane> {
    match topic {
        RecordTopic::Control | RecordTopic::Events => Some(0),
        RecordTopic::Consumers => Some(lane_of(&key.split_once('\0')?.0.parse().ok()?, lanes)),
        RecordTopic::State => match key.strip_prefix("source/") {
            Some(entry) => {
                let mut segments = entry.split('/');
                let source = segments.next()?.parse().ok()?;
                Some(lane_of_part(&source, segments.next()?.parse().ok()?, lanes))
            }
            None => Some(lane_of(&EndpointId::from_record_key(key.as_bytes())?.tenant, lanes)),
        },
    }
}

/// A request's lines, by destination.
#[derive(Default)]
pub struct ImportPart {
    /// This is carried out before the records are appended.
    resets_sources: bool,
    control: Vec<Record>,
    /// Only the last record of each key, so that the order of the appends does not matter.
    records: BTreeMap<(Partition, String), Record>,
    pub feeds: BTreeMap<Lane, Vec<ImportedFeed>>,
}

impl ImportPart {
    /// Parses a request's body for a deployment with `lanes` lanes. It is public for the fuzzer.
    pub fn parse(body: &[u8], lanes: Lane) -> Result<Self, Problem> {
        let mut part = Self::default();
        let mut feeds = Vec::new();
        for (line, number) in body.split_inclusive(|&byte| byte == b'\n').zip(1_u32..) {
            // The parser's message could quote a secret.
            part.add(line, &mut feeds, lanes).ok_or_else(|| {
                Code::InvalidRequest.because(format_args!("line {number} of this part is invalid"))
            })?;
        }
        for imported in feeds {
            part.feeds.entry(lane_of(&imported.feed.tenant, lanes)).or_default().push(imported);
        }
        Ok(part)
    }

    /// Returns `None` if the line is invalid, or out of place.
    fn add(&mut self, line: &[u8], feeds: &mut Vec<ImportedFeed>, lanes: Lane) -> Option<()> {
        match Line::read(line).ok()? {
            None => {
                let change = read_change(line)?;
                let group = feeds.last_mut().filter(|group| group.checkpoint.is_none())?;
                let previous =
                    group.changes.last().map_or(group.horizon.emptied_at, |it| it.position);
                if change.position <= previous || change.position > MAX_IMPORTED_POSITION {
                    return None;
                }
                group.changes.push(change);
            }
            Some(Line::Feed(header)) => {
                let FeedHeader { tenant, collection, incarnation, epoch, .. } = header.clone();
                let FeedHeader { emptied_at, purged_to, loading, .. } = header;
                let horizon = Horizon { emptied_at, purged_to, loading };
                if horizon.min_cursor() > MAX_IMPORTED_POSITION {
                    return None;
                }
                let (feed, changes) = (Feed { tenant, collection }, Vec::new());
                feeds.push(ImportedFeed {
                    feed,
                    incarnation,
                    epoch,
                    horizon,
                    changes,
                    checkpoint: None,
                });
            }
            Some(Line::Checkpoint { sequence, count, checksum }) => {
                let tally = Tally { count, checksum: checksum.parse().ok()? };
                feeds.last_mut()?.checkpoint = Some((sequence, tally));
            }
            Some(Line::Record { topic, key, value }) => {
                let lane = lane_of_record(topic, &key, lanes)?;
                let record = match value {
                    Some(json) => encoded_json_record(key.clone(), json.into_bytes()),
                    None => Record::tombstone(key.clone()),
                };
                let (topic, record) = match topic {
                    RecordTopic::Control => {
                        self.control.push(record);
                        return Some(());
                    }
                    RecordTopic::State => (Topic::State, record),
                    RecordTopic::Consumers => (Topic::Consumers, record),
                    RecordTopic::Events => {
                        (Topic::Events, EventRecord::from_record(&record).ok()?.to_record())
                    }
                };
                self.records.insert((topic.partition(lane), key), record);
            }
            Some(Line::ResetSources) => self.resets_sources = true,
            Some(Line::Start(_) | Line::End(_) | Line::Failure { .. }) => return None,
        }
        Some(())
    }
}
