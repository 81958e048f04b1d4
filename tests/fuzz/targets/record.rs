//! Whatever another program has put into a topic is refused, or is read so that it writes back.
#![no_main]

use scrollgate_log::{
    Record,
    format::{FeedRecord, Order, Position, Receipt, Reject},
};

// The input is a key, a header and perhaps a value, with `|` between them.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut parts = input.splitn(3, |&byte| byte == b'|').map(|part| part.to_vec().into());
    let [key, header, value] = [(); 3].map(|()| parts.next());
    let record = Record { key: key.unwrap_or_default(), header: header.unwrap_or_default(), value };

    if let Ok(read) = FeedRecord::from_record(&record) {
        assert_eq!(FeedRecord::from_record(&read.clone().into_record()).unwrap(), read);
    }
    if let Ok(read) = Order::from_record(&record) {
        let written = match &read {
            Order::Batch(batch) => batch.to_record(),
            Order::Command(command) => command.to_record(),
        };
        assert_eq!(Order::from_record(&written).unwrap(), read);
    }
    if let Ok(read) = Position::from_record(&record) {
        assert_eq!(Position::from_record(&read.to_record()).unwrap(), read);
    }
    if let Ok(read) = Receipt::from_record(&record) {
        assert_eq!(Receipt::from_record(&read.to_record()).unwrap(), read);
    }
    if let Ok(read) = Reject::from_record(&record) {
        assert_eq!(Reject::from_record(&read.to_record()).unwrap(), read);
    }
});
