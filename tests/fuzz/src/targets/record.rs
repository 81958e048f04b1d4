//! Fuzzes the decoders of Kafka records, because another program can write anything to a topic. A
//! record must either be rejected, or decode to a value that is unchanged by encoding and decoding
//! it again.

use scrollgate_log::{
    Record,
    format::{CommitRecord, FeedRecord, InboxRecord, Receipt, RejectRecord},
};

/// The input is a key, a header and an optional value, separated by `|`.
pub fn check(input: &[u8]) {
    let mut fields = input.splitn(3, |&byte| byte == b'|').map(|field| field.to_vec().into());
    let key = fields.next();
    let header = fields.next();
    let value = fields.next();
    let record = Record { key: key.unwrap_or_default(), header: header.unwrap_or_default(), value };

    if let Ok(decoded) = FeedRecord::from_record(&record) {
        assert_eq!(FeedRecord::from_record(&decoded.clone().into_record()).unwrap(), decoded);
    }
    if let Ok(decoded) = InboxRecord::from_record(&record) {
        let encoded = match &decoded {
            InboxRecord::Batch(batch) => batch.to_record(),
            InboxRecord::Command(command) => command.to_record(),
            InboxRecord::Import(step) => step.to_record(),
        };
        assert_eq!(InboxRecord::from_record(&encoded).unwrap(), decoded);
    }
    if let Ok(decoded) = CommitRecord::from_record(&record) {
        assert_eq!(CommitRecord::from_record(&decoded.to_record()).unwrap(), decoded);
    }
    if let Ok(decoded) = Receipt::from_record(&record) {
        assert_eq!(Receipt::from_record(&decoded.to_record()).unwrap(), decoded);
    }
    if let Ok(decoded) = RejectRecord::from_record(&record) {
        assert_eq!(RejectRecord::from_record(&decoded.to_record()).unwrap(), decoded);
    }
}
