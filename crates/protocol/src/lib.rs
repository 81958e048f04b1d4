//! The vocabulary of scrollgate: names, changes, lines, cursors and the checksum. No I/O.

pub mod body;
mod change;
mod checksum;
mod cursor;
pub mod json;
pub mod limits;
pub mod line;
mod names;
mod time;

pub use change::{Change, Object, Origin, SpelledVersion, Version};
pub use checksum::{Digest, Tally};
pub use cursor::{ACCOUNT, Cursor, Epoch, FeedTag, MalformedCursor};
pub use names::{CollectionName, Feed, InvalidName, ObjectId, Tenant};
pub use time::{InvalidTime, Period, Timestamp};
