//! A proxy before each broker. It knows Kafka's frames, and so can trouble one client alone.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    runtime::Runtime,
    time::sleep,
};

use crate::wait_until;

const LIST_OFFSETS: [u8; 2] = 2_u16.to_be_bytes();
const ADD_PARTITIONS_TO_TXN: [u8; 2] = 24_u16.to_be_bytes();
const END_TXN: [u8; 2] = 26_u16.to_be_bytes();
const WRITE_TXN_MARKERS: [u8; 2] = 27_u16.to_be_bytes();

#[derive(Clone, Copy, PartialEq)]
pub enum Trouble {
    Cut,
    /// Nothing passes until it ends, and then all does.
    Stall,
    /// Each frame is held for up to 400 ms.
    Delay,
    /// The first request of every transaction is held until it ends.
    HeldTransactions,
    /// Every commit takes so long that it could have been retried.
    SlowEndTxn,
    /// Now and then a request takes effect, and its connection closes before the answer.
    LostAnswers,
    /// Now and then a commit's connection closes, and the broker gets that commit after its retry.
    LateEndTxn,
    /// Every commit's connection closes, and the broker never gets it.
    LostEndTxn,
    /// A connection closes when it asks for a watermark of any topic but this one.
    WatermarksOnlyOf(&'static str),
}

#[derive(Default)]
struct Rules {
    /// By `client.id`.
    troubles: Mutex<HashMap<String, Trouble>>,
    held_transactions: AtomicUsize,
    late_commits: AtomicUsize,
    lost_commits: AtomicUsize,
    /// Topics that get no transaction markers.
    unmarked: Mutex<Vec<String>>,
    lost_markers: AtomicUsize,
}

pub struct Proxy {
    runtime: Runtime,
    rules: Arc<Rules>,
}

impl Default for Proxy {
    fn default() -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        Self { runtime: runtime.unwrap(), rules: Arc::default() }
    }
}

impl Proxy {
    /// Gives the port that leads to `broker`.
    pub fn before(&self, broker: u16) -> u16 {
        let listener = self.runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (port, rules) = (listener.local_addr().unwrap().port(), Arc::clone(&self.rules));
        self.runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(Arc::clone(&rules).relay(client, broker));
            }
        });
        port
    }

    pub fn trouble(&self, client: &str, trouble: Trouble, meanwhile: impl FnOnce()) {
        self.rules.troubles.lock().insert(client.into(), trouble);
        meanwhile();
        self.rules.troubles.lock().remove(client);
    }

    /// Keeps transaction markers from these topics, as Kafka 4.4 does where a partition has no
    /// leader, until `meanwhile` has ended and one is lost.
    pub fn lose_markers<T>(&self, topics: Vec<String>, meanwhile: impl FnOnce() -> T) -> T {
        let before = self.rules.lost_markers.load(SeqCst);
        *self.rules.unmarked.lock() = topics;
        let result = meanwhile();
        wait_until("a lost marker", || self.rules.lost_markers.load(SeqCst) > before);
        self.rules.unmarked.lock().clear();
        result
    }

    pub fn held_transactions(&self) -> usize {
        self.rules.held_transactions.load(SeqCst)
    }

    /// How many the brokers have answered.
    pub fn late_commits(&self) -> usize {
        self.rules.late_commits.load(SeqCst)
    }

    pub fn lost_commits(&self) -> usize {
        self.rules.lost_commits.load(SeqCst)
    }
}

/// With its length.
async fn frame(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = from.read_u32().await?;
    let mut frame = length.to_be_bytes().to_vec();
    frame.resize(4 + length as usize, 0);
    from.read_exact(&mut frame[4..]).await?;
    Ok(frame)
}

/// It follows the length, the kind, the version and the correlation id.
fn client_id(request: &[u8]) -> String {
    let length = i16::from_be_bytes([request[12], request[13]]).max(0) as usize;
    String::from_utf8_lossy(&request[14..][..length]).into()
}

fn find(frame: &[u8], name: &str) -> Option<usize> {
    frame.windows(name.len()).position(|it| it == name.as_bytes())
}

/// Replaces a topic's name in a frame with one as long, and gives what follows it.
fn disguise<'a>(frame: &'a mut [u8], name: &str, disguised: &str) -> Option<&'a mut [u8]> {
    let start = find(frame, name)?;
    let (found, rest) = frame[start..].split_at_mut(name.len());
    found.copy_from_slice(disguised.as_bytes());
    Some(rest)
}

impl Rules {
    /// Sends the markers to topics that do not exist, and names those.
    fn misdirect(&self, request: &mut [u8]) -> Vec<String> {
        let mut misdirected = Vec::new();
        for topic in self.unmarked.lock().iter() {
            while disguise(request, topic, &topic.to_uppercase()).is_some() {
                misdirected.push(topic.clone());
            }
        }
        misdirected
    }

    /// Tells the coordinator that the markers were written.
    fn cover_up(&self, answer: &mut [u8], misdirected: Vec<String>) {
        for topic in misdirected {
            // A count follows, and then each partition's number, error and empty tags.
            let rest = disguise(answer, &topic.to_uppercase(), &topic).unwrap();
            let count = usize::from(rest[0] - 1);
            rest[1..].chunks_mut(7).take(count).for_each(|partition| partition[4..6].fill(0));
            self.lost_markers.fetch_add(1, SeqCst);
        }
    }

    /// Waits for as long as a frame is held up.
    async fn admit(&self, client: &str) -> io::Result<Option<Trouble>> {
        loop {
            let trouble = self.troubles.lock().get(client).copied();
            match trouble {
                Some(Trouble::Cut) => return Err(io::ErrorKind::ConnectionReset.into()),
                Some(Trouble::Stall) => {
                    sleep(Duration::from_millis(rand::random_range(20..200))).await
                }
                Some(Trouble::Delay) => {
                    sleep(Duration::from_millis(rand::random_range(0..400))).await;
                    return Ok(trouble);
                }
                _ => return Ok(trouble),
            }
        }
    }

    async fn hold_transaction(&self, client: &str) {
        self.held_transactions.fetch_add(1, SeqCst);
        while self.troubles.lock().get(client) == Some(&Trouble::HeldTransactions) {
            sleep(Duration::from_millis(20)).await;
        }
    }

    async fn relay(self: Arc<Self>, mut client: TcpStream, port: u16) -> io::Result<()> {
        let mut broker = TcpStream::connect(("127.0.0.1", port)).await?;
        [&client, &broker].iter().try_for_each(|it| it.set_nodelay(true))?;
        let ((requests, mut to_client), (answers, mut to_broker)) =
            (client.split(), broker.split());
        let (mut requests, mut answers) = (BufReader::new(requests), BufReader::new(answers));
        let mut request = frame(&mut requests).await?;
        let name = client_id(&request);
        // A coordinator has one request under way at a time.
        let misdirected = Mutex::new(Vec::new());
        let up = async {
            loop {
                let trouble = self.admit(&name).await?;
                if let Some(Trouble::WatermarksOnlyOf(topic)) = trouble
                    && request[4..6] == LIST_OFFSETS
                    && find(&request, topic).is_none()
                {
                    return Ok(None);
                }
                if trouble == Some(Trouble::HeldTransactions)
                    && request[4..6] == ADD_PARTITIONS_TO_TXN
                {
                    self.hold_transaction(&name).await;
                }
                match trouble.filter(|_| request[4..6] == END_TXN) {
                    Some(Trouble::SlowEndTxn) => sleep(Duration::from_millis(900)).await,
                    Some(Trouble::LateEndTxn) if rand::random_bool(0.3) => {
                        return io::Result::Ok(Some(request));
                    }
                    Some(Trouble::LostEndTxn) => {
                        self.lost_commits.fetch_add(1, SeqCst);
                        return Ok(None);
                    }
                    _ => {}
                }
                if request[4..6] == WRITE_TXN_MARKERS {
                    *misdirected.lock() = self.misdirect(&mut request);
                }
                to_broker.write_all(&request).await?;
                request = frame(&mut requests).await?;
            }
        };
        let down = async {
            loop {
                let mut answer = frame(&mut answers).await?;
                self.cover_up(&mut answer, std::mem::take(&mut misdirected.lock()));
                if self.admit(&name).await? == Some(Trouble::LostAnswers) && rand::random_bool(0.05)
                {
                    return io::Result::Ok(None);
                }
                to_client.write_all(&answer).await?;
            }
        };
        let held = tokio::select! { held = up => held?, none = down => none? };
        let Some(commit) = held else { return Ok(()) };
        drop(client);
        sleep(Duration::from_millis(rand::random_range(300..1500))).await;
        broker.write_all(&commit).await?;
        frame(&mut broker).await?;
        self.late_commits.fetch_add(1, SeqCst);
        Ok(())
    }
}
