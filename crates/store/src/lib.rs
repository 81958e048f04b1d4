//! A local, ordered key-value store with snapshots and atomic writes. It is built on LMDB, which no
//! other crate uses directly.
//!
//! A [`Store`] has eight [`Table`]s, whose keys and values are byte strings. [`Store::read`]
//! provides a snapshot as [`Rows`], and [`Store::write`] provides a [`Transaction`]. There are two
//! kinds of store:
//!
//! - A [durable](Store::durable) store syncs every write to disk. The embedded log uses one.
//! - A [cache](Store::cache) does not sync its writes, and is discarded when it is opened if it can
//!   no longer be trusted. It holds data that can be rebuilt from the log, such as the view.
//!
//! The crate starts no threads or tasks. Every call runs on the caller's thread, and may block on
//! the disk.
//!
//! # Invariants
//!
//! - Writes run one at a time, concurrently with any number of reads. The exception is a write that
//!   has to enlarge the memory map, which first waits for the open snapshots to end.
//! - Every row has a checksum. A corrupt row causes [`Error::Corrupt`], and is neither returned nor
//!   reported as absent.
//! - A write that fails for lack of space causes [`Error::DiskFull`], which names the directory.

mod copy;
mod disk_full;
mod marker;
mod rows;

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use heed::{CommitOrAbort, Env, EnvFlags, EnvOpenOptions, MdbError, WithoutTls};
use parking_lot::{Mutex, RwLock};

pub use disk_full::DiskFull;
use marker::CacheMarker;
use rows::Database;
pub use rows::{Row, Rows, Table, Transaction, decode};

/// Before each write, the memory map must be twice the size of the data plus this many bytes, so
/// that the largest single write fits. The map uses address space, not disk space.
const MAP_HEADROOM: usize = 1 << 30;
/// The size of LMDB's reader table. It exceeds the number of threads that can hold a snapshot at
/// once.
const MAX_SNAPSHOTS: u32 = 1024;
/// The size of LMDB's lock file, which has a header and 64 bytes for each snapshot.
const LOCK_FILE_BYTES: usize = 4096 + 64 * MAX_SNAPSHOTS as usize;
/// The error number `EIO`.
const INPUT_OUTPUT_ERROR: i32 = 5;
/// How long [`Store::check`] scans a sealed cache. The remaining rows are verified when they are
/// read.
const QUICK_CHECK_DURATION: Duration = Duration::from_secs(2);

/// A failed store operation.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the local store failed: {0}")]
    Engine(#[from] heed::Error),
    /// A file operation failed, or a value could not be encoded or decoded.
    #[error("the local store failed: {0}")]
    Io(#[from] io::Error),
    /// A checksum, the order of the keys or a table's row count is wrong.
    #[error("the local store is corrupt")]
    Corrupt,
    #[error(transparent)]
    DiskFull(DiskFull),
}

impl Error {
    /// Replaces the error of a write in `directory` with [`Self::DiskFull`] if that was its cause.
    fn or_disk_full(self, directory: &Path) -> Self {
        let (Self::Io(cause) | Self::Engine(heed::Error::Io(cause))) = &self else { return self };
        // The write that fills a disk succeeds in part, and LMDB reports that as `EIO`. Only another
        // write can tell it from a hardware fault.
        let disk_full = match cause.raw_os_error() {
            Some(INPUT_OUTPUT_ERROR) => DiskFull::probe(directory),
            _ => DiskFull::from_error(directory, cause),
        };
        disk_full.map_or(self, Self::DiskFull)
    }

    /// Returns whether this crate's checks or LMDB itself found the stored data to be corrupt.
    pub fn is_corruption(&self) -> bool {
        use MdbError::{Corrupted, PageNotFound};
        matches!(self, Self::Corrupt | Self::Engine(heed::Error::Mdb(Corrupted | PageNotFound)))
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An open store, which occupies one directory.
pub struct Store {
    directory: PathBuf,
    env: Env<WithoutTls>,
    tables: Vec<Database>,
    page_size: usize,
    /// Snapshots hold this lock for reading. Growing the memory map can move it, and so requires
    /// the lock for writing.
    map_lock: RwLock<()>,
    /// Set while a write waits for `map_lock`.
    is_waiting_to_grow: AtomicBool,
    /// Serialises writes, so that no write transaction is open while the map grows.
    write_lock: Mutex<()>,
    /// The marker file of a cache. A durable store has none.
    marker: Option<CacheMarker>,
}

impl Store {
    /// Opens or creates a store whose writes are on disk when [`Self::write`] returns.
    pub fn durable(directory: &Path) -> Result<Self> {
        let store = Self::open(directory, EnvFlags::empty(), None)?;
        // A new file survives a power cut only if the directory entries that lead to it do. Sync
        // the store's directory and the two above it, which may also be new.
        for ancestor in directory.canonicalize()?.ancestors().take(3) {
            if let Ok(ancestor) = fs::File::open(ancestor) {
                ancestor.sync_all().map_err(|error| Error::Io(error).or_disk_full(directory))?;
            }
        }
        Ok(store)
    }

    /// Opens or creates a store that does not sync its writes to disk.
    ///
    /// `identity` describes what the cache is a copy of. The existing contents are discarded if
    /// they were written for a different identity, if they were last written more than 14 days ago,
    /// or if the host may have crashed before they reached the disk.
    pub fn cache(directory: &Path, identity: &str) -> Result<Self> {
        let marker = CacheMarker::new(directory, identity);
        if directory.exists() && !marker.is_cache_trusted() {
            tracing::info!(directory = %directory.display(), "discarding a cache, to rebuild it");
            fs::remove_dir_all(directory)?;
        }
        fs::create_dir_all(directory)
            .and_then(|()| marker.mark_open())
            .map_err(|error| Error::Io(error).or_disk_full(directory))?;
        Self::open(directory, EnvFlags::NO_SYNC, Some(marker))
    }

    /// Verifies the cache in `directory` by reading its rows and performing a test write.
    ///
    /// If the cache was sealed and its file is not truncated, the check succeeds early after 2 s
    /// without an error. A corrupt file can crash LMDB, so call this function in a separate
    /// process.
    pub fn check(directory: &Path) -> Result<()> {
        let store = Self::open(directory, EnvFlags::NO_SYNC, None)?;
        let started = Instant::now();
        let used_bytes = (store.env.info().last_page_number * store.page_size) as u64;
        let is_quick =
            CacheMarker::is_sealed(directory) && store.env.real_disk_size()? >= used_bytes;
        let txn = store.env.read_txn()?;
        for (number, table) in (0..).zip(&store.tables) {
            let mut count = 0;
            for row in Rows::new(&txn, &store.tables).ascending(Table::number(number), b"", b"")? {
                row?;
                count += 1;
                if is_quick && started.elapsed() > QUICK_CHECK_DURATION {
                    return Ok(());
                }
            }
            if count != table.len(&txn)? {
                return Err(Error::Corrupt);
            }
        }
        drop(txn);
        // LMDB reads its list of free pages only during a write, so write and delete a row to check
        // it.
        store.write(|txn| {
            txn.put(Table::number(0), b"\xff check", b"")?;
            txn.delete(Table::number(0), b"\xff check")
        })
    }

    fn open(directory: &Path, flags: EnvFlags, marker: Option<CacheMarker>) -> Result<Self> {
        Self::open_files(directory, flags, marker).map_err(|error| error.or_disk_full(directory))
    }

    #[expect(unsafe_code, reason = "LMDB maps its file into memory")]
    fn open_files(directory: &Path, flags: EnvFlags, marker: Option<CacheMarker>) -> Result<Self> {
        fs::create_dir_all(directory)?;
        allocate_lock_file(directory)?;
        let mut options = EnvOpenOptions::new().read_txn_without_tls();
        options.max_dbs(Table::COUNT.into()).max_readers(MAX_SNAPSHOTS).map_size(MAP_HEADROOM);
        // SAFETY: only LMDB writes the file, under its own locks. `Self::cache` discards a file
        // that a host crash may have left partly written because of `NO_SYNC`.
        let env = unsafe { options.flags(flags | EnvFlags::NO_READ_AHEAD).open(directory)? };
        let tables = env.create_databases_and_commit(env.write_txn()?, |opener, txn| {
            let mut tables = [None; Table::COUNT as usize];
            for (number, table) in tables.iter_mut().enumerate() {
                *table = Some(opener.create_database(txn, Some(&number.to_string()))?);
            }
            Ok::<_, heed::Error>(CommitOrAbort::<_, ()>::Commit(tables))
        })?;
        Ok(Self {
            directory: directory.into(),
            tables: tables.unwrap_commit().into_iter().flatten().collect(),
            page_size: env.unnamed_database_stat().page_size as usize,
            env,
            map_lock: RwLock::default(),
            is_waiting_to_grow: AtomicBool::new(false),
            write_lock: Mutex::default(),
            marker,
        })
    }

    /// Runs `read` on a snapshot of the store.
    ///
    /// An open snapshot prevents the store from reusing freed pages and from growing its memory
    /// map, so `read` must not wait for anything.
    pub fn read<T, E: From<Error>>(&self, read: impl FnOnce(Rows) -> Result<T, E>) -> Result<T, E> {
        let _map_guard = self.map_lock.read();
        let txn = self.env.read_txn().map_err(Error::from)?;
        read(Rows::new(&txn, &self.tables))
    }

    /// Runs `write` in a transaction, which is committed if `write` returns `Ok` and rolled back
    /// otherwise. Blocks while another write is in progress.
    pub fn write<T, E: From<Error>>(
        &self,
        write: impl FnOnce(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let _write_guard = self.write_lock.lock();
        self.grow_map_if_needed()?;
        let txn = self.env.write_txn().map_err(Error::from)?;
        let mut transaction = Transaction::new(txn, &self.tables, &self.directory);
        let written = write(&mut transaction)?;
        transaction.commit()?;
        Ok(written)
    }

    /// Returns the size of the pages that hold rows. The rest of the file is free for later writes.
    pub fn used_bytes(&self) -> Result<usize> {
        let _map_guard = self.map_lock.read();
        let txn = self.env.read_txn()?;
        self.tables.iter().map(|table| Ok(table.stat(&txn)?.non_free_page_size())).sum()
    }

    /// Returns whether a write is waiting for the open snapshots to end. New snapshots wait too, so a long
    /// read must check this often, and give up.
    pub fn is_waiting_to_grow(&self) -> bool {
        self.is_waiting_to_grow.load(Ordering::Relaxed)
    }

    /// Enlarges the memory map if the next write might not fit. The caller must hold `write_lock`.
    #[expect(unsafe_code, reason = "LMDB maps its file into memory")]
    fn grow_map_if_needed(&self) -> Result<()> {
        let info = self.env.info();
        let needed = 2 * info.last_page_number * self.page_size + MAP_HEADROOM;
        if info.map_size < needed {
            self.is_waiting_to_grow.store(true, Ordering::Relaxed);
            let _map_guard = self.map_lock.write();
            self.is_waiting_to_grow.store(false, Ordering::Relaxed);
            // SAFETY: the caller holds `write_lock` and this function holds `map_lock` exclusively,
            // so no transaction is open.
            unsafe { self.env.resize((needed + 1).next_power_of_two())? };
        }
        Ok(())
    }

    /// Syncs a cache to disk and marks it as sealed, so that it is still trusted after a reboot.
    /// Call this only after the last write.
    pub fn seal(&self) -> Result<()> {
        self.env.force_sync().map_err(|error| Error::from(error).or_disk_full(&self.directory))?;
        if let Some(marker) = &self.marker {
            marker.mark_sealed().map_err(|error| Error::Io(error).or_disk_full(&self.directory))?;
        }
        Ok(())
    }
}

/// Creates LMDB's lock file with all of its blocks, unless it exists. LMDB would create a sparse file
/// and map it into memory, and on a full disk the process would then die of `SIGBUS`, with no message.
fn allocate_lock_file(directory: &Path) -> io::Result<()> {
    let path = directory.join("lock.mdb");
    match fs::File::options().write(true).create_new(true).mode(0o600).open(&path) {
        Ok(mut file) => {
            file.write_all(&vec![0; LOCK_FILE_BYTES]).inspect_err(|_| _ = fs::remove_file(&path))
        }
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
}
