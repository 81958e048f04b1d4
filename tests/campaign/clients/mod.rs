//! The tenants, with their writers and readers.

mod mirror;
mod reader;
mod route;
mod writer;

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    thread::{Scope, sleep},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use reqwest::Method;
use scrollgate_harness::{Call, Mock, client};
use serde_json::json;

use crate::{
    history::{ACCOUNT, Story},
    rig::{Rig, Server},
};
pub use mirror::Mirror;
use reader::Reader;
use route::Route;
use writer::Writer;

/// Each kind has one tenant in each lane.
const BUSY: [&str; 4] = ["busy-0", "busy-8", "busy-1", "busy-3"];
/// These read only when they are hinted, and write only once they have read their last write. So
/// each write is a feed's last, and a lost hint stalls them.
const QUIET: [&str; 4] = ["quiet-2", "quiet-0", "quiet-8", "quiet-6"];

const PAGER: &str = "pager";
const POLLER: &str = "account's long poll";
const STREAMS: [(&str, &str); 2] = [("stream", "churn"), ("account's stream", ACCOUNT)];
const HINTED: &str = "hinted reader";

const LAST_READ: Duration = Duration::from_secs(10);

pub struct Tenant {
    name: &'static str,
    key: String,
    hints: Option<Mock>,
    sent: AtomicU64,
    /// The highest request number that each lasting reader has seen.
    seen: BTreeMap<&'static str, AtomicU64>,
    story: Mutex<Story>,
    incidents: Mutex<Vec<String>>,
    /// When each request began that failed, and whose retry failed too.
    pub failed_retries: Mutex<Vec<Instant>>,
}

/// Readers stop first, because a stream notices that only with its next line.
#[derive(Default)]
pub struct Switches {
    pub reading: AtomicBool,
    pub writing: AtomicBool,
}

impl Tenant {
    pub fn all(rig: &Rig) -> Vec<Self> {
        BUSY.into_iter().chain(QUIET).map(|name| Self::new(name, rig)).collect()
    }

    fn new(name: &'static str, rig: &Rig) -> Self {
        let post = |what, body| {
            let path = format!("/admin/tenants/{name}/{what}");
            rig.gateways[0].private(Method::POST, &path).json(&body).expect(201).json()
        };
        let hints = QUIET.contains(&name).then(|| Mock::always(204));
        hints.iter().for_each(|it| _ = post("hints", json!({ "url": it.url("/") })));
        let readers: &[_] =
            if hints.is_some() { &[HINTED] } else { &[PAGER, POLLER, STREAMS[0].0, STREAMS[1].0] };
        Self {
            name,
            key: post("keys", json!({}))["key"].as_str().unwrap().into(),
            hints,
            sent: 0.into(),
            seen: readers.iter().map(|&reader| (reader, 0.into())).collect(),
            story: Story { tenant: name, ..Story::default() }.into(),
            incidents: Mutex::default(),
            failed_retries: Mutex::default(),
        }
    }

    fn incident(&self, what: String) {
        self.incidents.lock().push(format!("{what} ({})", self.name));
    }

    pub fn next_request(&self) -> u64 {
        self.sent.load(SeqCst) + 1
    }

    /// A reader that has not seen this request or a later one.
    pub fn laggard(&self, request: u64) -> Option<String> {
        let (reader, _) = self.seen.iter().find(|(_, seen)| seen.load(SeqCst) < request)?;
        Some(format!("the {reader} of {}", self.name))
    }

    pub fn set_to_work<'a>(
        &'a self,
        scope: &'a Scope<'a, '_>,
        rig: &'a Rig,
        on: &'a Switches,
        seed: u64,
    ) {
        let reads = || on.reading.load(SeqCst);
        let reader =
            move |name, feed, home| Reader::new(self, Route::new(&rig.gateways, home), name, feed);
        let keep_reading = |name, feed, home, read: Box<dyn Fn(&mut Reader) + Send + 'a>| {
            scope.spawn(move || {
                let mut reader = reader(name, feed, home);
                while reads() {
                    read(&mut reader);
                }
                reader.finish();
            });
        };
        let writer = move |home, seed| {
            let (route, random) = (Route::new(&rig.workers, home), StdRng::seed_from_u64(seed));
            Writer { tenant: self, route, random, unsure: None }
        };

        if let Some(hints) = &self.hints {
            let answered = Mutex::new(0);
            keep_reading(
                HINTED,
                ACCOUNT,
                None,
                Box::new(move |reader| {
                    let received = hints.count();
                    if std::mem::replace(&mut *answered.lock(), received) < received {
                        while !reader.page("") && reads() {}
                    }
                    pause(20);
                }),
            );
            scope.spawn(move || {
                let mut writer = writer(None, seed);
                while on.writing.load(SeqCst) {
                    let written = writer.write();
                    while written.is_some_and(|it| self.laggard(it).is_some())
                        && on.writing.load(SeqCst)
                    {
                        pause(400);
                    }
                }
            });
            return;
        }
        keep_reading(
            PAGER,
            "ledger",
            None,
            Box::new(|reader| pause(if reader.page("") { 200 } else { 1 })),
        );
        keep_reading(POLLER, ACCOUNT, None, Box::new(|reader| _ = reader.page("wait=2")));
        for (home, (name, feed)) in STREAMS.into_iter().enumerate() {
            let stream =
                move |reader: &mut Reader| reader.stream(|| reads() && rand::random_bool(0.9995));
            keep_reading(name, feed, Some(home), Box::new(stream));
            scope.spawn(move || {
                let mut writer = writer(Some(home), seed + home as u64);
                while on.writing.load(SeqCst) {
                    if writer.write().is_some() {
                        sleep(Duration::from_millis(writer.random.random_range(0..400)));
                    }
                }
            });
        }
        scope.spawn(move || {
            for feed in ["churn", ACCOUNT].into_iter().cycle().take_while(|_| reads()) {
                let mut newcomer = reader("newcomer", feed, None);
                while !newcomer.page("") && reads() {}
                newcomer.finish();
                pause(5_000);
            }
        });
    }

    pub fn silent_gateway(&self, rig: &Rig) -> Option<String> {
        let answers = |gateway: &Server| {
            let end =
                client().get(gateway.public_url("/feed/_all?cursor=now")).bearer_auth(&self.key);
            end.try_reply().is_ok_and(|it| it.text().contains(r#""checkpoint""#))
        };
        let silent = rig.gateways.iter().find(|gateway| !answers(gateway))?;
        Some(format!("a checkpoint of {} from {}", self.name, silent.process.name))
    }

    /// Reads each feed once more from each gateway, and hands over all that happened.
    pub fn finish(&self, rig: &Rig) -> (Story, Vec<String>) {
        let mut ledger = String::new();
        for gateway in rig.gateways.chunks(1) {
            for feed in [ACCOUNT, "churn", "ledger"] {
                let mut last = Reader::new(self, Route::new(gateway, None), "last reader", feed);
                let started = Instant::now();
                if !(0..).take_while(|_| started.elapsed() < LAST_READ).any(|_| last.page("")) {
                    self.incident(format!("recovery: {feed} cannot be read"));
                }
                ledger = last.finish();
            }
        }
        (
            Story { ledger, ..std::mem::take(&mut self.story.lock()) },
            std::mem::take(&mut self.incidents.lock()),
        )
    }
}

fn pause(longest_millis: u64) {
    sleep(Duration::from_millis(rand::random_range(0..longest_millis)));
}
