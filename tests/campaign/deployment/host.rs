//! The parts of a node's machine that a fault can change: its wall clock, its boot id, and the writes
//! that have not reached its disk. They are simulated for that node alone, by `preload.c`.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use rand::{RngExt, rngs::StdRng};
use scrollgate_harness::{Process, repository, wait_until};
use tempfile::TempDir;

/// The path of the library, which is compiled at its first use.
static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let [unfinished, library] = ["preload.new", "preload.so"].map(|name| directory.join(name));
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-O2", "-o"]).arg(&unfinished);
    compile.arg(repository().join("tests/campaign/deployment/preload.c")).arg("-ldl");
    Process::run(&mut compile).success();
    // Overwriting the file would crash any process that has it loaded.
    fs::rename(unfinished, &library).unwrap();
    library
});

/// The fields of the control file, in the order of `struct control` in `preload.c`.
#[derive(Clone, Copy)]
enum Field {
    ClockOffsetSeconds,
    HasReadShiftedClock,
    IsRecording,
    HasRecordedWrite,
}

const CONTROL_FILE_BYTES: u64 = 4 * 8;

pub struct Host {
    directory: TempDir,
    /// The node maps this file into its memory, and so sees each change at once.
    control: File,
}

impl Host {
    pub fn new() -> Self {
        let directory = TempDir::new().unwrap();
        fs::create_dir(directory.path().join("journals")).unwrap();
        let control = File::create_new(directory.path().join("control")).unwrap();
        control.set_len(CONTROL_FILE_BYTES).unwrap();
        let host = Self { directory, control };
        host.change_boot_id();
        host
    }

    /// Makes the command load the library, without which the clock and the writes are left alone.
    pub fn configure(&self, serve: &mut Command) {
        serve.env("LD_PRELOAD", &*LIBRARY).env("CAMPAIGN_HOST", self.directory.path());
    }

    /// Returns the file that the node sees in the place of the kernel's boot id.
    pub fn boot_id_file(&self) -> PathBuf {
        self.directory.path().join("boot_id")
    }

    fn change_boot_id(&self) {
        fs::write(self.boot_id_file(), format!("{:032x}\n", rand::random::<u128>())).unwrap();
    }

    fn set(&self, field: Field, value: i64) {
        self.control.write_all_at(&value.to_ne_bytes(), 8 * field as u64).unwrap();
    }

    fn is_set(&self, field: Field) -> bool {
        let mut bytes = [0; 8];
        self.control.read_exact_at(&mut bytes, 8 * field as u64).unwrap();
        bytes != [0; 8]
    }

    /// Shifts the node's wall clock while `action` runs.
    pub fn with_clock_offset(&self, seconds: i64, action: impl FnOnce()) {
        self.set(Field::HasReadShiftedClock, 0);
        self.set(Field::ClockOffsetSeconds, seconds);
        wait_until("the node to read its clock", || self.is_set(Field::HasReadShiftedClock));
        action();
        self.set(Field::ClockOffsetSeconds, 0);
    }

    /// Starts to record the node's unsynced writes, and waits for the first one. Earlier writes count
    /// as having reached the disk.
    pub fn record_writes(&self) {
        self.set(Field::HasRecordedWrite, 0);
        self.set(Field::IsRecording, 1);
        wait_until("the node to write", || self.is_set(Field::HasRecordedWrite));
    }

    /// Undoes some or all of the recorded writes that the node has not synced, and changes the boot
    /// id. The node must have exited.
    pub fn lose_power(&self, data_directory: &Path, random: &mut StdRng) {
        self.set(Field::IsRecording, 0);
        let loss_rate = if random.random() { 1.0 } else { 0.5 };
        for entry in fs::read_dir(self.directory.path().join("journals")).unwrap() {
            let entry = entry.unwrap();
            let name = entry.file_name().into_string().unwrap().replace('%', "/");
            let journal = fs::read(entry.path()).unwrap();
            fs::remove_file(entry.path()).unwrap();
            // A source deletes its state when it moves to another worker.
            let path = data_directory.join(name);
            if !path.exists() {
                continue;
            }
            let file = File::options().write(true).open(path).unwrap();
            for (offset, old_bytes) in journal_entries(&journal).into_iter().rev() {
                if random.random_bool(loss_rate) {
                    file.write_all_at(old_bytes, offset).unwrap();
                }
            }
        }
        self.change_boot_id();
    }
}

/// Returns the offset and the overwritten bytes of each write. If the node was killed while it added
/// the last entry, that write never began, and is left out.
fn journal_entries(mut journal: &[u8]) -> Vec<(u64, &[u8])> {
    let mut entries = Vec::new();
    while let Some((offset, rest)) = journal.split_first_chunk::<8>()
        && let Some((length, rest)) = rest.split_first_chunk::<8>()
        && let Some((old_bytes, rest)) = rest.split_at_checked(u64::from_ne_bytes(*length) as usize)
    {
        entries.push((u64::from_ne_bytes(*offset), old_bytes));
        journal = rest;
    }
    entries
}
