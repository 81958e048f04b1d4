//! Fuzzes the parsers of an export file's lines, in every version of the format. A line must either be
//! rejected, or be unchanged by exporting and importing it again. The feeds of an accepted request must be
//! in order, and must reach their lanes' writers unchanged.

use scrollgate_control::backup::{
    ExportLine, JsonLine,
    with_cursors::{Line, read_change, write_change},
};
use scrollgate_gateway::ImportPart;
use scrollgate_log::format::{BatchId, ImportRecord, ImportStep, InboxRecord, ObjectState};

/// Checks that a line that can be read can also be written and read again, with the same result.
fn check_round_trip<T: JsonLine>(text: &[u8]) {
    let Ok(Some(line)) = T::read(text) else { return };
    let (mut first, mut second) = (Vec::new(), Vec::new());
    line.write_to(&mut first);
    T::read(&first).unwrap().unwrap().write_to(&mut second);
    assert_eq!(str::from_utf8(&first).unwrap(), str::from_utf8(&second).unwrap());
}

fn check_change(text: &[u8]) {
    let Some(change) = read_change(text) else { return };
    let state = ObjectState { erasure: change.erasure, ..change.state };
    let mut written = Vec::new();
    write_change(&mut written, (change.position, change.time), &state, &change.line).unwrap();
    assert!(matches!(Line::read(&written), Ok(None)), "a change looks like another kind of line");
    assert_eq!(read_change(&written), Some(change));
}

fn check_request(body: &[u8]) {
    let Ok(part) = ImportPart::parse(body, 3) else { return };
    for feeds in part.feeds.into_values() {
        for feed in &feeds {
            let positions = feed.changes.iter().map(|change| change.position);
            let positions = std::iter::once(feed.horizon.emptied_at).chain(positions);
            assert!(positions.is_sorted_by(|earlier, later| earlier < later));
        }
        let record = ImportRecord { id: BatchId(0), export: 0, step: ImportStep::Feeds(feeds) };
        assert_eq!(
            InboxRecord::from_record(&record.to_record()).unwrap(),
            InboxRecord::Import(record)
        );
    }
}

/// The input is a file, or a part of one. The changes of versions 1 and 2 are left to the `change` target.
pub fn check(input: &[u8]) {
    check_request(input);
    for text in input.split(|&byte| byte == b'\n') {
        check_round_trip::<ExportLine>(text);
        check_round_trip::<Line>(text);
        check_change(text);
    }
}
