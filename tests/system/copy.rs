//! The setting for the tenant's commands: acme's `users`, and a database to copy them into.

use std::{
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use scrollgate_harness::{Database, Ended, PATIENCE, Process, scrollgate};
use serde_json::{Value, json};

use crate::acme::{Acme, upserts};

/// Runs each test once with SQLite, and once with PostgreSQL.
macro_rules! on_both_databases {
    ($($test:ident),* $(,)?) => {
        mod sqlite {$(
            #[test]
            fn $test() {
                super::$test($crate::copy::Copy::of_users(scrollgate_harness::Database::sqlite()));
            }
        )*}

        mod postgres {$(
            #[test]
            #[ignore = "needs PostgreSQL; use tests/run"]
            fn $test() {
                super::$test($crate::copy::Copy::of_users(scrollgate_harness::Database::postgres()));
            }
        )*}
    };
}
pub(crate) use on_both_databases;

/// Enough that the walk has to go down a prefix.
pub const USERS: u32 = 600;

pub struct Copy {
    pub acme: Acme,
    pub database: Database,
}

impl Copy {
    pub fn of_users(database: Database) -> Self {
        let acme = Acme::embedded();
        acme.write(upserts(0..USERS, 0));
        Self { acme, database }
    }

    /// `mirror` or `verify`, with its flags.
    pub fn command(&self, words: &str) -> Command {
        self.command_for("users", words)
    }

    pub fn command_for(&self, feed: &str, words: &str) -> Command {
        let mut command = scrollgate();
        command.args(words.split(' ')).arg(self.acme.public_url() + "/feed/" + feed);
        command.args(["--into", &self.database.target(), "--json"]);
        command.env("SCROLLGATE_KEY", &self.acme.key);
        command
    }

    pub fn run(&self, words: &str) -> Ended {
        Process::run(&mut self.command(words))
    }

    /// It is caught up on return.
    pub fn follow(&self) -> Process {
        let mut mirror = Process::start(&mut self.command("mirror --follow"));
        mirror.until("a checkpoint", |mirror| mirror.stdout().find("checksum"));
        mirror
    }

    pub fn equals_feed(&self) -> bool {
        self.database.objects("users") == self.acme.replica().objects
    }
}

/// The ids in a command's JSON report: `missing`, `extra` and `different`.
#[track_caller]
pub fn ids(ended: Ended, code: i32) -> Value {
    assert_eq!(ended.code, Some(code), "{ended:?}");
    let report: Value = serde_json::from_str(&ended.stdout).unwrap();
    json!([report["missing"], report["extra"], report["different"]])
}

/// Runs `job` while the ids from 100 to 199 keep being changed, deleted and made again.
pub fn under_live_writes<T>(acme: &Acme, job: impl FnOnce() -> T) -> T {
    let (done, started) = (AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        scope.spawn(|| {
            // A job that fails never says that it is done.
            while !done.load(Relaxed) && started.elapsed() < PATIENCE {
                let [id, other] = [(); 2].map(|()| rand::random_range(100..200));
                acme.write(json!([
                    { "object": { "id": id, "noise": rand::random::<u32>() } },
                    { "operation": "delete", "object_id": other },
                ]));
                thread::sleep(Duration::from_millis(5));
            }
        });
        let result = job();
        done.store(true, Relaxed);
        result
    })
}
