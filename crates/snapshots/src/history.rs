//! Checks that the log still has the history from which a snapshot was made.
//!
//! A restored log can grow past a snapshot's offsets and sequences again, so comparing those is not enough.
//! But every new writer records a gap of random length before its first change, and compaction keeps all
//! gaps. The gaps therefore identify a lane's history.

use scrollgate_log::inspect::LaneHistory;

use crate::format::Position;

/// Returns whether the lane has only been appended to since `position`.
pub fn continues(history: &LaneHistory, position: &Position) -> bool {
    let mut shared_gaps = 0;
    for (offset, gap) in &history.gaps {
        if position.gaps.binary_search(&gap.up_to).is_ok() {
            shared_gaps += 1;
        } else if *offset < position.offset || gap.after < position.sequence {
            // This writer began at a point before the snapshot, and yet the snapshot does not know of it.
            return false;
        }
    }
    shared_gaps == position.gaps.len()
        && history.end >= position.offset
        && history.sequence >= position.sequence
}

#[cfg(test)]
mod tests {
    use scrollgate_log::format::SequenceGap;

    use super::*;

    #[test]
    fn a_snapshot_is_recognised_as_lost_however_the_restored_log_has_grown() {
        let position = Position { offset: 50, sequence: 2_010, gaps: vec![1_000, 2_000] };
        // Each gap is given as its offset, the sequence before it, and its last sequence.
        let check = |gaps: &[(u64, u64, u64)], end, sequence| {
            let gaps = gaps.iter().map(|&(offset, after, up_to)| {
                (offset, SequenceGap { after, up_to, survivors: Default::default() })
            });
            continues(&LaneHistory { gaps: gaps.collect(), end, sequence }, &position)
        };
        let (first, second) = ((1, 0, 1_000), (20, 1_005, 2_000));
        assert!(check(&[first, second], 50, 2_010));
        assert!(check(&[first, second, (50, 2_010, 3_000)], 90, 3_001));

        // The log has not grown again, or only by probes.
        assert!(!check(&[first, second], 40, 2_010));
        assert!(!check(&[first, second], 90, 2_005));
        // A new writer has passed the snapshot.
        assert!(!check(&[first, second, (60, 2_005, 3_000)], 90, 3_001));
        assert!(!check(&[first, (60, 1_005, 3_000)], 90, 3_001));
        // Only tombstones were lost, which have no sequences of their own.
        assert!(!check(&[first, second, (45, 2_010, 3_000)], 90, 3_001));
        // The backup was at format level 1, whose writers record no gaps.
        assert!(!check(&[], 90, 3_001));
    }
}
