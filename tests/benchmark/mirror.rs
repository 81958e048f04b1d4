//! The `mirror` part: the cost of copying a million objects into SQLite with `scrollgate mirror`, against
//! `sqlite3 .import`, and of finding wrong rows in that copy with `scrollgate verify`.

use std::{
    fs,
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    process::Command,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Instant,
};

use scrollgate_harness::{Broker, Database, Node, Process, scrollgate};
use serde_json::Value;

use crate::{
    deployment::{BATCH_SIZE, BULK_TENANT, Deployment},
    measure::{elapsed_seconds, print_comparison},
};

/// The number of bytes that the relay has forwarded, in both directions together.
static RELAYED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Starts a TCP relay to the gateway's public listener, which counts the bytes that it forwards.
/// Returns the URL of the relay.
fn start_relay(gateway: &Node) -> String {
    let forward = |mut from: TcpStream, mut to: TcpStream| {
        let mut buffer = vec![0; 1 << 16];
        while let count @ 1.. = from.read(&mut buffer)? {
            RELAYED_BYTES.fetch_add(count, Relaxed);
            to.write_all(&buffer[..count])?;
        }
        to.shutdown(Shutdown::Write)
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let address = gateway.public_url().replace("http://", "");
    thread::spawn(move || {
        listener.incoming().try_for_each(|client| {
            let (client, server) = (client?, TcpStream::connect(&address)?);
            for (from, to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
                to.set_nodelay(true)?;
                thread::spawn(move || forward(from, to));
            }
            io::Result::Ok(())
        })
    });
    url
}

/// Returns the highest resident memory that the process has had, in MiB.
fn peak_memory_mib(process: &Process) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).ok()?;
    let kib = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? / 1024)
}

/// Returns how long `sqlite3 .import` takes to load the mirror's rows into a table with the same columns
/// and key. It has SQLite's default settings, and reads a file in the order of the mirror's table.
fn import_seconds(database: &Database) -> f64 {
    let directory = tempfile::tempdir().unwrap();
    let sqlite3 = |arguments: &[&str]| {
        let mut command = Command::new("sqlite3");
        Process::run(command.current_dir(&directory).args(arguments)).success()
    };
    // The ASCII format separates values with control characters, so it needs no quoting.
    let copy = database.target().replacen("sqlite:", "", 1);
    sqlite3(&[&copy, ".mode ascii", ".once rows", "SELECT id, object FROM things"]);
    fs::File::open(directory.path().join("rows")).unwrap().sync_all().unwrap();
    let create = "CREATE TABLE things (id TEXT NOT NULL PRIMARY KEY, object TEXT NOT NULL)";
    let seconds =
        elapsed_seconds(|| _ = sqlite3(&["imported.db", create, ".import --ascii rows things"]));
    assert_eq!(sqlite3(&["imported.db", "SELECT count(*) FROM things"]).trim(), "1000000");
    seconds
}

/// Loads a million objects for [`BULK_TENANT`], runs both commands, and prints their results.
pub fn run(broker: &Broker) {
    let deployment = Deployment::in_one_process(broker);
    deployment.write_batches(0..1_000_000 / BATCH_SIZE, |_| BULK_TENANT.into());
    let gateway = &deployment.gateway;
    // Otherwise the copy's syncs would wait for the load to reach the disk.
    Process::run(&mut Command::new("sync")).success();
    let url = start_relay(gateway) + "/feed/things";
    let key = gateway.new_key(BULK_TENANT);
    let database = Database::sqlite();
    let start = |arguments: &[&str]| {
        let mut command = scrollgate();
        command.args(arguments).args([&url, "--into", &database.target(), "--json"]);
        (Instant::now(), Process::start(command.env("SCROLLGATE_KEY", &key)))
    };

    // `--follow` keeps the process alive after the copy, so that its peak memory can be read.
    let (started, mut mirror) = start(&["mirror", "--follow"]);
    mirror.until("the copy", |mirror| mirror.stdout().find(r#""count":1000000"#));
    let seconds = started.elapsed().as_secs_f64();
    let peak = peak_memory_mib(&mirror).unwrap();
    let mirror_bytes = RELAYED_BYTES.swap(0, Relaxed) as f64;
    println!(
        "mirror           {seconds:>9.1} s, {:.1} MB moved, {peak} MiB of memory",
        mirror_bytes / 1e6
    );
    drop(mirror);
    let import_rate = 1e6 / import_seconds(&database);
    print_comparison("rows/s into SQLite", 1e6 / seconds, "sqlite3 .import", import_rate)
        .target_at_least(0.5);

    // Corrupt 10 rows. In `LIKE`, the second `_` matches any digit in the hundred-thousands place.
    database.query("UPDATE things SET object = '{}' WHERE id LIKE 'cus_00_12345'");
    let (started, mut verify) = start(&["verify"]);
    let report: Value = serde_json::from_str(&verify.wait().stdout).unwrap();
    assert_eq!(report["differences"], 10);
    let seconds = started.elapsed().as_secs_f64();
    let percent = 100.0 * RELAYED_BYTES.load(Relaxed) as f64 / mirror_bytes;
    println!("verify           {seconds:>9.1} s, {percent:.2}% of those bytes");
}
