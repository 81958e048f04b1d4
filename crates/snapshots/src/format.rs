//! The stored format of a snapshot.
//!
//! ```text
//! NAME/started     an empty file, which tells other nodes that the lane is being saved
//! NAME/000000 ...  the parts, each of which is a chunk of the view's rows in one zstd frame
//! NAME.manifest    the format's version, a Manifest in Borsh, and the XXH3-128 of both
//! ```
//!
//! Each part is a file of its own, and not a part of a multipart upload. An abandoned upload thus shows
//! up in an ordinary listing, and can be removed without a lifecycle rule on the bucket.

use std::{fmt, io};

use borsh::{BorshDeserialize, BorshSerialize};
use scrollgate_log::{Lane, Offset};
use scrollgate_protocol::{Timestamp, limits::MIB};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

const VERSION: u8 = 1;
pub const MANIFEST_SUFFIX: &str = ".manifest";
/// This is enough for a lane of several terabytes.
pub const MAX_MANIFEST_BYTES: u64 = 32 * MIB as u64;
/// A reader's limit on the size of a part, compressed or not. The view's chunks are much smaller.
const MAX_PART_BYTES: u32 = 32 * MIB as u32;
/// Decompression is about equally fast at every level, and higher ones would slow down the saver.
const COMPRESSION_LEVEL: i32 = 1;

/// Why a file cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("it is damaged")]
    Damaged,
    #[error("it has version {0} of the format, which this release cannot read")]
    UnknownVersion(u8),
}

/// The snapshots that can replace one another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series {
    pub lane: Lane,
    /// A hash of the format's version and of [`Manifest::kind`].
    kind_hash: u64,
}

impl Series {
    pub fn new(lane: Lane, kind: &str) -> Self {
        Self { lane, kind_hash: xxh3_64(&[&[VERSION], kind.as_bytes()].concat()) }
    }
}

/// The name of a snapshot. Later versions must keep its form, so that any node can remove any snapshot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub series: Series,
    /// The snapshot has every change that was committed before this time.
    pub time: Timestamp,
    /// A random number, which keeps two nodes from writing to the same files.
    pub nonce: u32,
}

impl Name {
    /// Returns `None` for the name of anything that is not a snapshot.
    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.strip_prefix("lane-")?.split('-');
        let lane = fields.next()?.parse().ok()?;
        let kind_hash = u64::from_str_radix(fields.next()?, 16).ok()?;
        let time = Timestamp(fields.next()?.parse().ok()?);
        let nonce = u32::from_str_radix(fields.next()?, 16).ok()?;
        let name = Self { series: Series { lane, kind_hash }, time, nonce };
        (name.to_string() == text).then_some(name)
    }

    pub fn manifest(&self) -> String {
        format!("{self}{MANIFEST_SUFFIX}")
    }

    pub fn start_marker(&self) -> String {
        format!("{self}/started")
    }

    pub fn part(&self, index: usize) -> String {
        format!("{self}/{index:06}")
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { series: Series { lane, kind_hash }, time, nonce } = self;
        write!(formatter, "lane-{lane:04}-{kind_hash:016x}-{:013}-{nonce:08x}", time.0)
    }
}

/// Describes a complete snapshot.
#[derive(Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Manifest {
    /// The snapshot's [`Name`]. Repeating it keeps a renamed file from passing for a newer snapshot.
    pub name: String,
    /// The view's description of its log, its layout and its contents.
    pub kind: String,
    pub position: Position,
    pub parts: Vec<Part>,
}

/// A point in the lane's history that the snapshot includes.
#[derive(Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Position {
    /// The lane's `positions` partition had been applied up to this offset.
    pub offset: Offset,
    /// The lane sequence of the last commit record before `offset`.
    pub sequence: u64,
    /// The last sequence of each of the lane's gaps, in ascending order.
    pub gaps: Vec<u64>,
}

impl Manifest {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let mut bytes = borsh::to_vec(&(VERSION, self))?;
        bytes.extend(xxh3_128(&bytes).to_le_bytes());
        Ok(bytes)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        let (body, checksum) = bytes.split_last_chunk().ok_or(FormatError::Damaged)?;
        match body.split_first() {
            _ if xxh3_128(body).to_le_bytes() != *checksum => Err(FormatError::Damaged),
            Some((&VERSION, manifest)) => borsh::from_slice(manifest).or(Err(FormatError::Damaged)),
            Some((&version, _)) => Err(FormatError::UnknownVersion(version)),
            None => Err(FormatError::Damaged),
        }
    }
}

/// Describes the file of one part.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Part {
    pub file_bytes: u32,
    /// The size after decompression.
    chunk_bytes: u32,
    /// The XXH3-128 of the file.
    checksum: u128,
}

impl Part {
    /// Returns the description and the contents of the file that holds `chunk`.
    pub fn pack(chunk: &[u8]) -> io::Result<(Self, Vec<u8>)> {
        let file = zstd::bulk::compress(chunk, COMPRESSION_LEVEL)?;
        let (file_bytes, chunk_bytes) = (file.len() as u32, chunk.len() as u32);
        Ok((Self { file_bytes, chunk_bytes, checksum: xxh3_128(&file) }, file))
    }

    /// Returns how many bytes to download at most.
    pub fn max_file_bytes(&self) -> u64 {
        self.file_bytes.min(MAX_PART_BYTES).into()
    }

    /// Verifies the part's file, and returns its chunk.
    pub fn unpack(&self, file: &[u8]) -> Result<Vec<u8>, FormatError> {
        if xxh3_128(file) != self.checksum || self.chunk_bytes > MAX_PART_BYTES {
            return Err(FormatError::Damaged);
        }
        zstd::bulk::decompress(file, self.chunk_bytes as usize).or(Err(FormatError::Damaged))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A zstd frame with the text `rows` in one raw block, as RFC 8878 describes it.
    const FRAME: &[u8] = b"\x28\xb5\x2f\xfd\x20\x04\x21\x00\x00rows";

    fn example() -> (Name, Manifest) {
        let series = Series::new(3, "kind");
        let name = Name { series, time: Timestamp(1_700_000_000_000), nonce: 0xabc };
        let position = Position { offset: 7, sequence: 300, gaps: vec![100, 200] };
        let parts = vec![Part { file_bytes: 13, chunk_bytes: 4, checksum: xxh3_128(FRAME) }];
        (name, Manifest { name: name.to_string(), kind: "kind".into(), position, parts })
    }

    #[test]
    fn the_snapshot_format_stays_as_it_is() {
        let (name, manifest) = example();
        let bytes = manifest.encode().unwrap();
        let files = [name.start_marker(), name.part(1), name.manifest()].join("\n");
        insta::assert_snapshot!(format!("{files}\n{}", bytes.escape_ascii()));
        assert_eq!(manifest.parts[0].unpack(FRAME).unwrap(), b"rows");
        assert_eq!(Manifest::decode(&bytes), Ok(manifest));
        assert_eq!(Name::parse(&name.to_string()), Some(name));
    }

    #[test]
    fn damage_to_any_byte_of_a_snapshot_is_detected() {
        fn damaged_copies(file: &[u8]) -> impl Iterator<Item = Vec<u8>> {
            let flipped = (0..file.len() * 8).map(|bit| {
                let mut copy = file.to_vec();
                copy[bit / 8] ^= 1 << (bit % 8);
                copy
            });
            let truncated = (0..file.len()).map(|length| file[..length].to_vec());
            flipped.chain(truncated).chain([[file, b"\0"].concat()])
        }
        for copy in damaged_copies(&example().1.encode().unwrap()) {
            assert_eq!(Manifest::decode(&copy), Err(FormatError::Damaged));
        }
        let (part, file) = Part::pack(&b"rows".repeat(100)).unwrap();
        for copy in damaged_copies(&file) {
            assert_eq!(part.unpack(&copy), Err(FormatError::Damaged));
        }
    }

    #[test]
    fn a_newer_snapshot_format_is_named() {
        let manifest = [&[2][..], &xxh3_128(&[2]).to_le_bytes()].concat();
        assert_eq!(Manifest::decode(&manifest), Err(FormatError::UnknownVersion(2)));
    }
}
