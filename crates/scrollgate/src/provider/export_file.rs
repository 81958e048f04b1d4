//! Reads and validates an export file without cursors, for both `export` and `import`. The format is defined in
//! [`scrollgate_control::backup`].

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Result, bail, ensure};
use scrollgate_control::backup::{ExportLine, FORMAT, JsonLine};
use scrollgate_protocol::limits::MIB;
use serde::Serialize;

use super::progress::byte_progress_bar;
use crate::output::Output;

/// The maximum number of bytes that are read as one line. It is larger than any valid change, and
/// limits memory use if the file is not an export.
const MAX_LINE_BYTES: u64 = 8 * MIB as u64;

/// The number of items of each kind in an export file.
#[derive(Default, Serialize)]
pub struct ExportSummary {
    pub collections: u64,
    pub feeds: u64,
    pub objects: u64,
    pub keys: u64,
    pub endpoints: u64,
}

impl ExportSummary {
    /// Reads the whole file and counts its items. Fails unless the file is a complete export in a
    /// format that this version can read.
    pub fn from_file(path: &Path) -> Result<Self> {
        let mut summary = Self::default();
        let mut has_ended = false;
        for (line, number) in read_lines(path)?.zip(1..) {
            let item = ExportLine::read(&line?);
            match item.as_ref() {
                Ok(Some(ExportLine::Start { format, .. })) if number == 1 => {
                    ensure!(
                        *format <= FORMAT,
                        "the file was written by a newer version of scrollgate; upgrade to read it"
                    )
                }
                _ if number == 1 => {
                    bail!(
                        "the file was not written by `scrollgate export`, or has been modified or compressed"
                    )
                }
                _ if has_ended => bail!("line {number} comes after the export's `end` line"),
                Ok(Some(ExportLine::Collection(_))) => summary.collections += 1,
                Ok(Some(ExportLine::Feed { count, .. })) => {
                    summary.feeds += 1;
                    summary.objects += count;
                }
                Ok(Some(ExportLine::Key(_) | ExportLine::PartnerKey(_))) => summary.keys += 1,
                Ok(Some(ExportLine::Endpoint(_))) => summary.endpoints += 1,
                Ok(Some(ExportLine::End)) => has_ended = true,
                Ok(Some(ExportLine::Failure { detail })) => bail!("the export failed: {detail}"),
                // The line is a change.
                Ok(None) => {}
                // Omit the parser's message, because it could quote a secret.
                Ok(Some(ExportLine::Start { .. })) | Err(_) => {
                    bail!("line {number} is damaged or cut short")
                }
            }
        }
        ensure!(has_ended, "the export is cut short: it has no `end` line");
        Ok(summary)
    }

    /// Prints the counts. The text form starts with `verb`, such as "exported".
    pub fn report(&self, output: Output, verb: &str) -> Result<()> {
        let Self { collections, feeds, objects, keys, endpoints } = self;
        let line = format!(
            "{verb} {collections} collections, {feeds} feeds with {objects} objects, {keys} keys and {endpoints} hint endpoints"
        );
        output.report(self, [line])
    }
}

/// Returns the file's non-blank lines, without byte order marks or surrounding whitespace. Shows a
/// progress bar while they are read.
pub fn read_lines(path: &Path) -> Result<impl Iterator<Item = Result<Vec<u8>>>> {
    let progress = byte_progress_bar(Some(path.metadata()?.len()));
    let mut file = BufReader::new(progress.wrap_read(File::open(path)?));
    let lines = std::iter::from_fn(move || {
        let mut line = Vec::new();
        match file.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
            Ok(0) => None,
            Ok(_) => {
                let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
                Some(Ok(line.trim_ascii().to_vec()))
            }
            Err(error) => Some(Err(error.into())),
        }
    });
    Ok(lines.filter(|line| !matches!(line, Ok(line) if line.is_empty())))
}
