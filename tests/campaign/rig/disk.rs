//! A small disk of a node's own, which can fill up and rot. It is a tmpfs in a private namespace,
//! so it needs no privileges, and it ends with its handle.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{ErrorKind, Write},
    os::unix::fs::FileExt,
    path::PathBuf,
    process::Command,
    thread,
    time::Duration,
};

use rand::{RngExt, rngs::StdRng};
use scrollgate_harness::Process;
use tempfile::TempDir;

const VIEW: &str = "scrollgate-data/view.cache";

pub struct Disk {
    keeper: Process,
    mount: TempDir,
}

impl Disk {
    pub fn new() -> Self {
        let (mount, mut unshare) = (TempDir::new().unwrap(), Command::new("unshare"));
        let keep = r#"mount -t tmpfs -o size=512m tmpfs "$0" && echo mounted && exec sleep 7200"#;
        unshare.args(["--map-root-user", "--mount", "sh", "-c", keep]).arg(mount.path());
        let mut keeper = Process::start(&mut unshare);
        keeper.until("a disk", |keeper| keeper.stdout().contains("mounted").then_some(()));
        Self { keeper, mount }
    }

    /// The same command, run in this disk's directory.
    pub fn around(&self, inner: &Command) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["--user", "--mount", "--preserve-credentials", "--target"]);
        nsenter.arg(self.keeper.id().to_string()).args(["env", "--chdir"]).arg(self.mount.path());
        nsenter.arg(inner.get_program()).args(inner.get_args());
        for (name, value) in inner.get_envs() {
            match value.map(OsStr::to_owned) {
                Some(value) => nsenter.env(name, value),
                None => nsenter.env_remove(name),
            };
        }
        nsenter
    }

    fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/root{}/{name}", self.keeper.id(), self.mount.path().display()).into()
    }

    /// Nothing else outlasts a restart, except the embedded log.
    pub fn wipe(&self) {
        fs::remove_dir_all(self.path(VIEW)).unwrap();
    }

    /// Keeps it full, even if the node frees some of it.
    pub fn fill(&self, meanwhile: impl FnOnce() + Send) {
        let (mut filler, block) = (File::create(self.path("filler")).unwrap(), vec![0; 1 << 20]);
        thread::scope(|scope| {
            let meanwhile = scope.spawn(meanwhile);
            while !meanwhile.is_finished() {
                if let Err(error) = filler.write_all(&block) {
                    assert_eq!(error.kind(), ErrorKind::StorageFull);
                    thread::sleep(Duration::from_millis(5));
                }
            }
        });
        fs::remove_file(self.path("filler")).unwrap();
    }

    /// Writes noise over a few bytes, or over whole sectors, all over the view.
    pub fn corrupt(&self, random: &mut StdRng) {
        let view = self.path(VIEW).join("data.mdb");
        let view = File::options().write(true).open(view).unwrap();
        let (size, mut noise) =
            (view.metadata().unwrap().len(), vec![0_u8; 1 << random.random_range(0..10)]);
        for _ in 0..1 << random.random_range(3..9) {
            random.fill(&mut noise[..]);
            view.write_all_at(&noise, random.random_range(0..size - noise.len() as u64)).unwrap();
        }
    }
}
