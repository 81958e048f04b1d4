//! What a tenant's copy of a million objects costs to make, and to verify.

use std::{
    fs,
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Instant,
};

use scrollgate_harness::{Database, Node, Process, scrollgate};
use serde_json::Value;

/// All that has passed through the relay, in both directions.
static BYTES: AtomicUsize = AtomicUsize::new(0);

/// Gives the URL of a relay to the gateway's public listener.
fn relay(gateway: &Node) -> String {
    let pump = |mut from: TcpStream, mut to: TcpStream| {
        let mut buffer = vec![0; 1 << 16];
        while let count @ 1.. = from.read(&mut buffer)? {
            BYTES.fetch_add(count, Relaxed);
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
                thread::spawn(move || pump(from, to));
            }
            io::Result::Ok(())
        })
    });
    url
}

fn peak_mib(process: &Process) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).ok()?;
    let kib = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? / 1024)
}

/// The tenant `bulk` must have its million objects.
pub fn measure(gateway: &Node) {
    let (url, key) = (relay(gateway) + "/feed/things", gateway.new_key("bulk"));
    let database = Database::sqlite();
    let start = |words: &[&str]| {
        let mut command = scrollgate();
        command.args(words).args([&url, "--into", &database.target(), "--json"]);
        (Instant::now(), Process::start(command.env("SCROLLGATE_KEY", &key)))
    };

    let (started, mut mirror) = start(&["mirror", "--follow"]);
    mirror.until("the copy", |mirror| mirror.stdout().find(r#""count":1000000"#));
    let (seconds, peak) = (started.elapsed().as_secs_f64(), peak_mib(&mirror).unwrap());
    let whole = BYTES.swap(0, Relaxed) as f64;
    println!(
        "mirror           {seconds:>9.1} s, {:.1} MB moved, {peak} MiB of memory",
        whole / 1e6
    );
    drop(mirror);

    database.query("UPDATE things SET object = '{}' WHERE id LIKE 'cus_00_12345'");
    let (started, mut verify) = start(&["verify"]);
    let report: Value = serde_json::from_str(&verify.wait().stdout).unwrap();
    assert_eq!(report["differences"], 10);
    let (seconds, moved) = (started.elapsed().as_secs_f64(), BYTES.load(Relaxed) as f64);
    println!("verify           {seconds:>9.1} s, {:.2}% of those bytes", 100.0 * moved / whole);
}
