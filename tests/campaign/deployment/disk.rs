//! A small private disk for one node, which a fault can fill or corrupt.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{ErrorKind, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

use rand::{RngExt, rngs::StdRng};
use scrollgate_harness::Process;
use tempfile::TempDir;

/// The directory of the node's view, relative to the root of the disk.
const VIEW_DIRECTORY: &str = "scrollgate-data/view.cache";

/// A tmpfs of 1 GiB. It is mounted in its own user and mount namespaces, so it needs no
/// privileges, and it disappears when this value is dropped and the node has exited.
pub struct Disk {
    /// A process that only sleeps. It keeps the namespaces alive while the node is restarted.
    namespace_holder: Process,
    mount_point: TempDir,
}

impl Disk {
    /// The node sees `boot_id_file` in the place of the kernel's boot id.
    pub fn new(boot_id_file: &Path) -> Self {
        let mount_point = TempDir::new().unwrap();
        let script = r#"mount -t tmpfs -o size=1g tmpfs "$0" &&
            mount --bind "$1" /proc/sys/kernel/random/boot_id && echo mounted && exec sleep 7200"#;
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(mount_point.path());
        let mut namespace_holder = Process::start(unshare.arg(boot_id_file));
        namespace_holder.until("the disk to be mounted", |holder| {
            holder.stdout().contains("mounted").then_some(())
        });
        Self { namespace_holder, mount_point }
    }

    /// Returns a command that runs `inner` in the disk's namespaces, with the root of the disk as
    /// its working directory.
    pub fn wrap_command(&self, inner: &Command) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["--user", "--mount", "--preserve-credentials", "--target"]);
        nsenter.arg(self.namespace_holder.id().to_string());
        nsenter.args(["env", "--chdir"]).arg(self.mount_point.path());
        nsenter.arg(inner.get_program()).args(inner.get_args());
        for (name, value) in inner.get_envs() {
            match value.map(OsStr::to_owned) {
                Some(value) => nsenter.env(name, value),
                None => nsenter.env_remove(name),
            };
        }
        nsenter
    }

    /// Returns the path by which the test, which is outside the namespaces, reaches a file on the
    /// disk.
    fn path(&self, name: &str) -> PathBuf {
        let holder = self.namespace_holder.id();
        format!("/proc/{holder}/root{}/{name}", self.mount_point.path().display()).into()
    }

    pub fn data_directory(&self) -> PathBuf {
        self.path("scrollgate-data")
    }

    /// Deletes the node's view. Apart from the embedded log, which is kept, the view is the only
    /// state that a node carries over a restart.
    pub fn delete_view(&self) {
        fs::remove_dir_all(self.path(VIEW_DIRECTORY)).unwrap();
    }

    /// Fills the disk and keeps it full while `action` runs, even if the node frees some space.
    pub fn keep_full_during(&self, action: impl FnOnce() + Send) {
        let mut filler = File::create(self.path("filler")).unwrap();
        let block = vec![0; 1 << 20];
        thread::scope(|scope| {
            let action = scope.spawn(action);
            while !action.is_finished() {
                if let Err(error) = filler.write_all(&block) {
                    assert_eq!(error.kind(), ErrorKind::StorageFull);
                    thread::sleep(Duration::from_millis(5));
                }
            }
        });
        fs::remove_file(self.path("filler")).unwrap();
    }

    /// Writes random bytes at 8 to 256 random offsets in the view's database file. All writes have
    /// the same length, which is between one byte and a sector of 512 bytes.
    pub fn corrupt_view(&self, random: &mut StdRng) {
        let path = self.path(VIEW_DIRECTORY).join("data.mdb");
        let view = File::options().write(true).open(path).unwrap();
        let size = view.metadata().unwrap().len();
        let mut noise = vec![0_u8; 1 << random.random_range(0..10)];
        for _ in 0..1 << random.random_range(3..9) {
            random.fill(&mut noise[..]);
            view.write_all_at(&noise, random.random_range(0..size - noise.len() as u64)).unwrap();
        }
    }
}
