//! Reading and writing rows. Keys sort as bytes.
//!
//! LMDB notices no flipped bit. So each value is followed by a checksum of its row and one of its key
//! alone, and a search is believed only if the keys on both sides of where it ended are sound.

use std::{io::Write, iter, ops::Bound};

use borsh::{BorshDeserialize, BorshSerialize};
use heed::{RoTxn, RwTxn, types::Bytes};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Error, Result};

pub(crate) type Database = heed::Database<'static, Bytes, Bytes>;

/// A key and its value.
pub type Row<'a> = (&'a [u8], &'a [u8]);

/// One of the eight tables that every store has.
#[derive(Debug, Clone, Copy)]
pub struct Table(usize);

impl Table {
    pub(crate) const COUNT: u8 = 8;

    pub const fn number(number: u8) -> Self {
        assert!(number < Self::COUNT);
        Self(number as usize)
    }
}

/// Reads a value that [`Transaction::save`] wrote.
pub fn decode<T: BorshDeserialize>(value: &[u8]) -> Result<T> {
    Ok(borsh::from_slice(value)?)
}

fn checksums(key: &[u8], value: &[u8]) -> [u8; 8] {
    (xxh3_64(key) ^ xxh3_64(value) << 32).to_be_bytes()
}

fn checked<'a>(key: &[u8], stored: &'a [u8]) -> Result<&'a [u8]> {
    match stored.split_last_chunk() {
        Some((value, sums)) if *sums == checksums(key, value) => Ok(value),
        _ => Err(Error::Corrupt),
    }
}

/// A damaged key sends a search astray, which would make a row look absent.
fn check_neighbour(row: Option<Row>, is_in_order: impl Fn(&[u8]) -> bool) -> Result<()> {
    let is_sound =
        |(key, stored): Row| stored.ends_with(&checksums(key, b"")[4..]) && is_in_order(key);
    row.is_none_or(is_sound).then_some(()).ok_or(Error::Corrupt)
}

/// The store at one instant.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    txn: &'a RoTxn<'a>,
    tables: &'a [Database],
}

impl<'a> Rows<'a> {
    pub(crate) fn new(txn: &'a RoTxn<'a>, tables: &'a [Database]) -> Self {
        Self { txn, tables }
    }

    pub fn get(self, table: Table, key: &[u8]) -> Result<Option<&'a [u8]>> {
        let next = self.search(table, key)?;
        match next.filter(|(found, _)| *found == key) {
            Some((_, stored)) => checked(key, stored).map(Some),
            None => self.check_search(table, key, next).map(|()| None),
        }
    }

    /// The first row from `key` on, unchecked.
    fn search(self, table: Table, key: &[u8]) -> Result<Option<Row<'a>>> {
        Ok(self.tables[table.0].get_greater_than_or_equal_to(self.txn, key)?)
    }

    /// Fails if the search for `key`, which ended at `next`, went astray.
    fn check_search(self, table: Table, key: &[u8], next: Option<Row>) -> Result<()> {
        check_neighbour(next, |next| next >= key)?;
        let previous = self.tables[table.0].get_lower_than(self.txn, key)?;
        check_neighbour(previous, |previous| previous < key)
    }

    pub fn load<T: BorshDeserialize>(self, table: Table, key: &[u8]) -> Result<Option<T>> {
        self.get(table, key)?.map(decode).transpose()
    }

    /// The rows from `first` on, in order, for as long as their keys start with `prefix`.
    pub fn ascending<'p>(
        self,
        table: Table,
        prefix: &'p [u8],
        first: &[u8],
    ) -> Result<impl Iterator<Item = Result<Row<'a>>> + use<'a, 'p>> {
        // LMDB refuses empty keys, even as bounds.
        let start = if first.is_empty() { Bound::Unbounded } else { Bound::Included(first) };
        let mut rows = self.tables[table.0].range(self.txn, &(start, Bound::Unbounded))?;
        let next = rows.next().transpose()?;
        if !first.is_empty() {
            self.check_search(table, first, next)?;
        }
        // A range that has ended must not be asked again.
        Ok(within(prefix, next.map(|row| iter::once(Ok(row)).chain(rows)).into_iter().flatten()))
    }

    /// The rows below `above`, last first, for as long as their keys start with `prefix`.
    pub fn descending<'p>(
        self,
        table: Table,
        prefix: &'p [u8],
        above: &[u8],
    ) -> Result<impl Iterator<Item = Result<Row<'a>>> + use<'a, 'p>> {
        self.check_search(table, above, self.search(table, above)?)?;
        let bounds = (Bound::Unbounded, Bound::Excluded(above));
        Ok(within(prefix, self.tables[table.0].rev_range(self.txn, &bounds)?))
    }
}

fn within<'a>(
    prefix: &[u8],
    rows: impl Iterator<Item = heed::Result<Row<'a>>>,
) -> impl Iterator<Item = Result<Row<'a>>> {
    rows.map(|row| {
        let (key, stored) = row?;
        Ok((key, checked(key, stored)?))
    })
    // Comparing with an empty slice is slow in glibc, which then loads from no valid address.
    .take_while(|row| prefix.is_empty() || !matches!(row, Ok((key, _)) if !key.starts_with(prefix)))
}

pub struct Transaction<'a> {
    txn: RwTxn<'a>,
    tables: &'a [Database],
}

impl<'a> Transaction<'a> {
    pub(crate) fn new(txn: RwTxn<'a>, tables: &'a [Database]) -> Self {
        Self { txn, tables }
    }

    pub(crate) fn commit(self) -> Result<()> {
        Ok(self.txn.commit()?)
    }

    /// The store with this transaction's writes.
    pub fn rows(&self) -> Rows<'_> {
        Rows::new(&self.txn, self.tables)
    }

    pub fn put(&mut self, table: Table, key: &[u8], value: &[u8]) -> Result<()> {
        let sums = checksums(key, value);
        Ok(self.tables[table.0].put_reserved(
            &mut self.txn,
            key,
            value.len() + sums.len(),
            |space| {
                space.write_all(value)?;
                space.write_all(&sums)
            },
        )?)
    }

    pub fn save(&mut self, table: Table, key: &[u8], value: &impl BorshSerialize) -> Result<()> {
        self.put(table, key, &borsh::to_vec(value)?)
    }

    pub fn delete(&mut self, table: Table, key: &[u8]) -> Result<()> {
        self.tables[table.0].delete(&mut self.txn, key)?;
        Ok(())
    }

    /// Deletes the rows from `first` up to, but not including, `end`.
    pub fn delete_range(&mut self, table: Table, first: &[u8], end: &[u8]) -> Result<()> {
        let bounds = (Bound::Included(first), Bound::Excluded(end));
        self.tables[table.0].delete_range(&mut self.txn, &bounds)?;
        Ok(())
    }
}
