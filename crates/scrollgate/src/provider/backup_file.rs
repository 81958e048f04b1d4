//! Reads and validates an export file that keeps cursors. The format is defined in
//! [`scrollgate_control::backup::with_cursors`].

use std::{collections::HashMap, path::Path};

use anyhow::{Context, Result, bail, ensure};
use data_encoding::HEXLOWER;
use scrollgate_control::backup::{
    JsonLine,
    with_cursors::{
        End, FORMAT, FeedHeader, Line, MAX_LINE_BYTES, RecordTopic, ResumePoint, Start,
    },
};
use scrollgate_log::format::is_projected;
use scrollgate_protocol::Digest;
use sha2::{Digest as _, Sha256};

use super::{
    export_file::{ExportSummary, read_lines},
    export_location::ExportLocation,
};

/// What a file that is known to be complete and unmodified contains.
pub struct BackupFile {
    pub start: Start,
    pub end: End,
    pub summary: ExportSummary,
}

impl BackupFile {
    /// Reads the whole file. Returns `None` if it does not start like an export that keeps cursors.
    pub fn validate(path: &Path) -> Result<Option<Self>> {
        let mut lines = read_lines(path)?;
        let Some(first) = lines.next().transpose()? else { return Ok(None) };
        let start = match Line::read(&first) {
            Ok(Some(Line::Start(start))) if start.format == FORMAT => start,
            _ => return Ok(None),
        };
        let mut hash = Sha256::new().chain_update(&first).chain_update(b"\n");
        let mut counter = Counter::default();
        for number in 2_u64.. {
            let Some(line) = lines.next().transpose()? else { break };
            match Line::read(&line) {
                Ok(Some(Line::End(end))) => {
                    ensure!(lines.next().is_none(), "the export continues after its `end` line");
                    ensure!(
                        HEXLOWER.encode(&hash.finalize()) == end.sha256,
                        "the file does not match its checksum, so it is damaged or has been modified"
                    );
                    return Ok(Some(Self { start, end, summary: counter.finish() }));
                }
                Ok(Some(Line::Failure { detail })) => bail!("the export failed: {detail}"),
                // Omit the parser's message, because it could quote a secret.
                Ok(Some(Line::Start(_))) | Err(_) => bail!("line {number} is damaged or cut short"),
                Ok(Some(other)) => counter.count(other),
                Ok(None) => {}
            }
            hash.update(&line);
            hash.update(b"\n");
        }
        bail!("the export is cut short: it has no `end` line")
    }
}

/// Returns where an earlier export ended. This reads only its last line.
pub async fn resume_point(file: &ExportLocation) -> Result<ResumePoint> {
    let end = file.read_end(MAX_LINE_BYTES as u64).await?;
    let last = end.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().context("it is empty")?;
    match Line::read(last) {
        Ok(Some(Line::End(end))) => Ok(end.next),
        _ => bail!("--since needs a complete export that keeps cursors"),
    }
}

#[derive(Default)]
struct Counter {
    summary: ExportSummary,
    current: Option<FeedHeader>,
    /// The last count of objects of each feed, by a hash of its name. A feed can have several checkpoints.
    objects: HashMap<Digest, u64>,
}

impl Counter {
    fn count(&mut self, line: Line) {
        match line {
            Line::Feed(header) => self.current = Some(header),
            Line::Checkpoint { count, .. } => {
                let Some(feed) = self.current.take() else { return };
                let is_emptied = count == 0 && feed.emptied_at > 0 && !feed.loading;
                if !is_projected(feed.incarnation) && !is_emptied {
                    let name =
                        Digest::of(&[feed.collection.as_bytes(), b"\0", feed.tenant.as_bytes()]);
                    self.objects.insert(name, count);
                }
            }
            Line::Record { topic: RecordTopic::Control, key, value: Some(_) } => {
                let summary = &mut self.summary;
                summary.collections += u64::from(key.starts_with("collection/"));
                summary.keys +=
                    u64::from(key.starts_with("key/") || key.starts_with("partner/key/"));
                summary.endpoints += u64::from(key.starts_with("endpoint/"));
            }
            _ => {}
        }
    }

    fn finish(self) -> ExportSummary {
        let (feeds, objects) = (self.objects.len() as u64, self.objects.values().sum());
        ExportSummary { feeds, objects, ..self.summary }
    }
}
