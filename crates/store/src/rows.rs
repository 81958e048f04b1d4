//! Reading and writing rows, with checksums. Keys are sorted as byte strings.
//!
//! LMDB does not detect corrupt data. Each stored value is therefore followed by two checksums: one
//! of the key and value, and one of the key alone. A corrupt key can also misdirect a search, and
//! so make a different row look absent. To detect that, a search that finds no exact match verifies
//! the keys on both sides of the position where it ended.

use std::{io::Write, iter, ops::Bound, path::Path};

use borsh::{BorshDeserialize, BorshSerialize};
use heed::{MdbError, PutFlags, RoTxn, RwTxn, types::Bytes};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Error, Result};

pub(crate) type Database = heed::Database<'static, Bytes, Bytes>;

/// A key and its value.
pub type Row<'a> = (&'a [u8], &'a [u8]);

/// One of the eight tables that every store has. The store's user decides what each table holds.
#[derive(Debug, Clone, Copy)]
pub struct Table(usize);

impl Table {
    pub(crate) const COUNT: u8 = 8;

    /// Returns the table with this number. Panics unless the number is below 8.
    pub const fn number(number: u8) -> Self {
        assert!(number < Self::COUNT);
        Self(number as usize)
    }
}

/// Decodes a Borsh value, such as one that [`Transaction::save`] wrote.
pub fn decode<T: BorshDeserialize>(value: &[u8]) -> Result<T> {
    Ok(borsh::from_slice(value)?)
}

/// Returns the 8 bytes that are stored after a value. The first four depend on both the key and the
/// value. The last four depend only on the key, so a key can be verified without hashing its value.
fn checksums(key: &[u8], value: &[u8]) -> [u8; 8] {
    (xxh3_64(key) ^ xxh3_64(value) << 32).to_be_bytes()
}

/// Verifies the checksums at the end of `stored`, and returns the value without them.
fn verify_value<'a>(key: &[u8], stored: &'a [u8]) -> Result<&'a [u8]> {
    match stored.split_last_chunk() {
        Some((value, sums)) if *sums == checksums(key, value) => Ok(value),
        _ => Err(Error::Corrupt),
    }
}

/// Verifies a row next to the position where a search ended, if there is such a row. Its key must
/// match its checksum, and must be on the expected side of the key that was searched for.
fn check_neighbour(row: Option<Row>, is_in_order: impl Fn(&[u8]) -> bool) -> Result<()> {
    let is_valid =
        |(key, stored): Row| stored.ends_with(&checksums(key, b"")[4..]) && is_in_order(key);
    if row.is_none_or(is_valid) { Ok(()) } else { Err(Error::Corrupt) }
}

/// Read access to a consistent state of the store: either a snapshot or an open transaction.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    txn: &'a RoTxn<'a>,
    tables: &'a [Database],
}

impl<'a> Rows<'a> {
    pub(crate) fn new(txn: &'a RoTxn<'a>, tables: &'a [Database]) -> Self {
        Self { txn, tables }
    }

    /// Returns a number that rises with every write to the store, so two snapshots with the same number
    /// have the same rows. It says nothing about the writes of an open transaction.
    pub fn version(self) -> usize {
        self.txn.id()
    }

    /// Returns the value that is stored under `key`, if there is one.
    pub fn get(self, table: Table, key: &[u8]) -> Result<Option<&'a [u8]>> {
        let next = self.search(table, key)?;
        match next.filter(|(found, _)| *found == key) {
            Some((_, stored)) => verify_value(key, stored).map(Some),
            None => self.check_search(table, key, next).map(|()| None),
        }
    }

    /// Returns the first row whose key is at least `key`. The row is not verified, and its value
    /// still includes the checksums.
    fn search(self, table: Table, key: &[u8]) -> Result<Option<Row<'a>>> {
        Ok(self.tables[table.0].get_greater_than_or_equal_to(self.txn, key)?)
    }

    /// Fails if a corrupt key may have misdirected the search for `key`, which ended at `next`.
    fn check_search(self, table: Table, key: &[u8], next: Option<Row>) -> Result<()> {
        check_neighbour(next, |next| next >= key)?;
        let previous = self.tables[table.0].get_lower_than(self.txn, key)?;
        check_neighbour(previous, |previous| previous < key)
    }

    /// Returns the value under `key`, decoded from Borsh. This is the counterpart of
    /// [`Transaction::save`].
    pub fn load<T: BorshDeserialize>(self, table: Table, key: &[u8]) -> Result<Option<T>> {
        self.get(table, key)?.map(decode).transpose()
    }

    /// Iterates in ascending order from the key `first`, inclusive, and stops at the first key that
    /// does not start with `prefix`. An empty `first` starts at the beginning of the table.
    pub fn ascending<'p>(
        self,
        table: Table,
        prefix: &'p [u8],
        first: &[u8],
    ) -> Result<impl Iterator<Item = Result<Row<'a>>> + use<'a, 'p>> {
        // LMDB rejects empty keys, even as bounds.
        let start = if first.is_empty() { Bound::Unbounded } else { Bound::Included(first) };
        let mut rows = self.tables[table.0].range(self.txn, &(start, Bound::Unbounded))?;
        let next = rows.next().transpose()?;
        if !first.is_empty() {
            self.check_search(table, first, next)?;
        }
        // LMDB's iterator must not be advanced after it has ended, so use it only if it had a row.
        Ok(verify_while_prefix(
            prefix,
            next.map(|row| iter::once(Ok(row)).chain(rows)).into_iter().flatten(),
        ))
    }

    /// Iterates in descending order from the key `above`, exclusive, and stops at the first key
    /// that does not start with `prefix`.
    pub fn descending<'p>(
        self,
        table: Table,
        prefix: &'p [u8],
        above: &[u8],
    ) -> Result<impl Iterator<Item = Result<Row<'a>>> + use<'a, 'p>> {
        self.check_search(table, above, self.search(table, above)?)?;
        let bounds = (Bound::Unbounded, Bound::Excluded(above));
        Ok(verify_while_prefix(prefix, self.tables[table.0].rev_range(self.txn, &bounds)?))
    }
}

/// Verifies each row and removes its checksums, and stops at the first key without `prefix`.
fn verify_while_prefix<'a>(
    prefix: &[u8],
    rows: impl Iterator<Item = heed::Result<Row<'a>>>,
) -> impl Iterator<Item = Result<Row<'a>>> {
    rows.map(|row| {
        let (key, stored) = row?;
        Ok((key, verify_value(key, stored)?))
    })
    // Skip the comparison for an empty prefix. An empty slice has a dangling pointer, and glibc's
    // `memcmp` is slow when it loads from an invalid address.
    .take_while(|row| prefix.is_empty() || !matches!(row, Ok((key, _)) if !key.starts_with(prefix)))
}

/// An open write transaction, which [`Store::write`](crate::Store::write) provides.
pub struct Transaction<'a> {
    txn: RwTxn<'a>,
    tables: &'a [Database],
    /// The store's directory. A large transaction writes pages there before it commits, so any of its
    /// operations can find the disk full.
    directory: &'a Path,
    /// Reused for encoding values, so that a row costs no allocation.
    encoded: Vec<u8>,
}

impl<'a> Transaction<'a> {
    pub(crate) fn new(txn: RwTxn<'a>, tables: &'a [Database], directory: &'a Path) -> Self {
        Self { txn, tables, directory, encoded: Vec::new() }
    }

    pub(crate) fn commit(self) -> Result<()> {
        check_write(self.txn.commit(), self.directory)
    }

    /// Returns read access to the store, including this transaction's uncommitted writes.
    pub fn rows(&self) -> Rows<'_> {
        Rows::new(&self.txn, self.tables)
    }

    /// Stores `value` under `key`, and replaces any existing value.
    pub fn put(&mut self, table: Table, key: &[u8], value: &[u8]) -> Result<()> {
        let sums = checksums(key, value);
        let result = self.tables[table.0].put_reserved(
            &mut self.txn,
            key,
            value.len() + sums.len(),
            |space| {
                space.write_all(value)?;
                space.write_all(&sums)
            },
        );
        check_write(result, self.directory)
    }

    /// Does the same as [`Self::put`], and is faster if `key` sorts after all of the table's keys.
    pub fn append(&mut self, table: Table, key: &[u8], value: &[u8]) -> Result<()> {
        self.encoded.clear();
        self.encoded.extend_from_slice(value);
        self.encoded.extend_from_slice(&checksums(key, value));
        let database = &self.tables[table.0];
        match database.put_with_flags(&mut self.txn, PutFlags::APPEND, key, &self.encoded) {
            // LMDB reports a key that is out of order like this, and changes nothing.
            Err(heed::Error::Mdb(MdbError::KeyExist)) => self.put(table, key, value),
            result => check_write(result, self.directory),
        }
    }

    /// Encodes `value` with Borsh, and stores it under `key`.
    pub fn save(&mut self, table: Table, key: &[u8], value: &impl BorshSerialize) -> Result<()> {
        self.save_with_suffix(table, key, value, b"")
    }

    /// Does the same as [`Self::save`], and stores the bytes of `suffix` after the encoded value.
    pub fn save_with_suffix(
        &mut self,
        table: Table,
        key: &[u8],
        value: &impl BorshSerialize,
        suffix: &[u8],
    ) -> Result<()> {
        let mut encoded = std::mem::take(&mut self.encoded);
        encoded.clear();
        value.serialize(&mut encoded)?;
        encoded.extend_from_slice(suffix);
        let result = self.put(table, key, &encoded);
        self.encoded = encoded;
        result
    }

    /// Deletes the row with this key, if there is one.
    pub fn delete(&mut self, table: Table, key: &[u8]) -> Result<()> {
        check_write(self.tables[table.0].delete(&mut self.txn, key), self.directory)?;
        Ok(())
    }

    /// Deletes the rows from `first` up to, but not including, `end`.
    pub fn delete_range(&mut self, table: Table, first: &[u8], end: &[u8]) -> Result<()> {
        let bounds = (Bound::Included(first), Bound::Excluded(end));
        check_write(self.tables[table.0].delete_range(&mut self.txn, &bounds), self.directory)?;
        Ok(())
    }
}

fn check_write<T>(result: heed::Result<T>, directory: &Path) -> Result<T> {
    result.map_err(|error| Error::from(error).or_disk_full(directory))
}
