//! The local ordered store: tables of byte rows, with snapshots and atomic writes.
//!
//! Only this crate knows that the engine is LMDB.

mod marker;
mod rows;

use std::{
    fs, io,
    path::Path,
    time::{Duration, Instant},
};

use heed::{CommitOrAbort, Env, EnvFlags, EnvOpenOptions, MdbError, WithoutTls};
use parking_lot::{Mutex, RwLock};

use marker::Marker;
use rows::Database;
pub use rows::{Row, Rows, Table, Transaction, decode};

/// Room for the largest single write, beyond doubling what is there. It is address space, not disk.
const HEADROOM: usize = 1 << 30;
/// Above the number of threads that can hold a snapshot at once.
const MAX_SNAPSHOTS: u32 = 1024;
/// A cache that was closed in good order is checked only for this long, and then as it is read.
const QUICK_CHECK: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the local store failed: {0}")]
    Engine(#[from] heed::Error),
    #[error("the local store failed: {0}")]
    Io(#[from] io::Error),
    #[error("the local store is corrupt")]
    Corrupt,
}

impl Error {
    pub fn is_corruption(&self) -> bool {
        use MdbError::{Corrupted, PageNotFound};
        matches!(self, Self::Corrupt | Self::Engine(heed::Error::Mdb(Corrupted | PageNotFound)))
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

pub struct Store {
    env: Env<WithoutTls>,
    tables: Vec<Database>,
    page_size: usize,
    /// Snapshots share it. Growing the memory map moves it, and so needs it alone.
    map: RwLock<()>,
    writer: Mutex<()>,
    marker: Option<Marker>,
}

impl Store {
    /// Opens a store whose writes are on disk when they return.
    pub fn durable(directory: &Path) -> Result<Self> {
        let store = Self::open(directory, EnvFlags::empty(), None)?;
        // A new file survives a power cut only once the directories that name it do.
        for directory in directory.canonicalize()?.ancestors().take(3) {
            if let Ok(directory) = fs::File::open(directory) {
                directory.sync_all()?;
            }
        }
        Ok(store)
    }

    /// Opens a store that does not wait for the disk.
    ///
    /// It opens empty if it was written for another `identity` or too long ago, or if its host may
    /// have crashed.
    pub fn cache(directory: &Path, identity: &str) -> Result<Self> {
        let marker = Marker::new(directory, identity);
        if directory.exists() && !marker.vouches_for_contents() {
            tracing::info!(directory = %directory.display(), "discarding a cache, to rebuild it");
            fs::remove_dir_all(directory)?;
        }
        fs::create_dir_all(directory)?;
        marker.mark_open()?;
        Self::open(directory, EnvFlags::NO_SYNC, Some(marker))
    }

    /// Reads a cache through. A corrupt one can crash LMDB, so call this in a process of its own.
    pub fn check(directory: &Path) -> Result<()> {
        let (store, started) = (Self::open(directory, EnvFlags::NO_SYNC, None)?, Instant::now());
        let used = (store.env.info().last_page_number * store.page_size) as u64;
        let is_quick = Marker::is_sealed(directory) && store.env.real_disk_size()? >= used;
        let txn = store.env.read_txn()?;
        for (number, table) in (0..).zip(&store.tables) {
            let mut count = 0;
            for row in Rows::new(&txn, &store.tables).ascending(Table::number(number), b"", b"")? {
                count += row.map(|_| 1)?;
                if is_quick && started.elapsed() > QUICK_CHECK {
                    return Ok(());
                }
            }
            if count != table.len(&txn)? {
                return Err(Error::Corrupt);
            }
        }
        drop(txn);
        // Only a write reads the list of free pages.
        store.write(|txn| {
            txn.put(Table::number(0), b"\xff check", b"")?;
            txn.delete(Table::number(0), b"\xff check")
        })
    }

    #[expect(unsafe_code, reason = "LMDB maps its file into memory")]
    fn open(directory: &Path, flags: EnvFlags, marker: Option<Marker>) -> Result<Self> {
        fs::create_dir_all(directory)?;
        let mut options = EnvOpenOptions::new().read_txn_without_tls();
        options.max_dbs(Table::COUNT.into()).max_readers(MAX_SNAPSHOTS).map_size(HEADROOM);
        // SAFETY: only LMDB writes the file, under its own locks, and the
        // marker discards what `NO_SYNC` may have left torn.
        let env = unsafe { options.flags(flags | EnvFlags::NO_READ_AHEAD).open(directory)? };
        let tables = env.create_databases_and_commit(env.write_txn()?, |opener, txn| {
            let mut tables = [None; Table::COUNT as usize];
            for (number, table) in tables.iter_mut().enumerate() {
                *table = Some(opener.create_database(txn, Some(&number.to_string()))?);
            }
            Ok::<_, heed::Error>(CommitOrAbort::<_, ()>::Commit(tables))
        })?;
        Ok(Self {
            tables: tables.unwrap_commit().into_iter().flatten().collect(),
            page_size: env.unnamed_database_stat().page_size as usize,
            env,
            map: RwLock::default(),
            writer: Mutex::default(),
            marker,
        })
    }

    /// Runs `read` on a snapshot.
    ///
    /// A snapshot keeps the store from reusing space, so `read` must not wait for anything.
    pub fn read<T, E: From<Error>>(&self, read: impl FnOnce(Rows) -> Result<T, E>) -> Result<T, E> {
        let _map = self.map.read();
        let txn = self.env.read_txn().map_err(Error::from)?;
        read(Rows::new(&txn, &self.tables))
    }

    /// Keeps all that `write` did, or nothing if it fails.
    pub fn write<T, E: From<Error>>(
        &self,
        write: impl FnOnce(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let _writer = self.writer.lock();
        self.make_room()?;
        let txn = self.env.write_txn().map_err(Error::from)?;
        let mut transaction = Transaction::new(txn, &self.tables);
        let written = write(&mut transaction)?;
        transaction.commit()?;
        Ok(written)
    }

    #[expect(unsafe_code, reason = "LMDB maps its file into memory")]
    fn make_room(&self) -> Result<()> {
        let info = self.env.info();
        let needed = 2 * info.last_page_number * self.page_size + HEADROOM;
        if info.map_size < needed {
            let _map = self.map.write();
            // SAFETY: the caller holds `writer` and this holds `map`, so no transaction is open.
            unsafe { self.env.resize((needed + 1).next_power_of_two())? };
        }
        Ok(())
    }

    /// Flushes a cache after its last write, so that it is trusted after a reboot too.
    pub fn seal(&self) -> Result<()> {
        self.env.force_sync()?;
        Ok(self.marker.as_ref().map_or(Ok(()), Marker::mark_sealed)?)
    }
}
