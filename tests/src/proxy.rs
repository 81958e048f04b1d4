//! A fault-injecting proxy that sits in front of each Kafka broker. It parses the headers of Kafka
//! requests, so it can apply a fault to one client, or to one type of request.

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

// Kafka API keys. A request frame has its API key in bytes 4 and 5, after the length.
const LIST_OFFSETS: [u8; 2] = 2_u16.to_be_bytes();
const ADD_PARTITIONS_TO_TXN: [u8; 2] = 24_u16.to_be_bytes();
const END_TXN: [u8; 2] = 26_u16.to_be_bytes();
const WRITE_TXN_MARKERS: [u8; 2] = 27_u16.to_be_bytes();

/// A fault that [`Proxy::with_fault`] applies to all connections of one client.
#[derive(Clone, Copy, PartialEq)]
pub enum NetworkFault {
    /// Closes each connection as soon as it carries a request or a response.
    Cut,
    /// Holds all requests and responses until the fault ends, and then delivers them.
    Stall,
    /// Delays each request and response by a random time of up to 400 ms.
    Delay,
    /// Delivers the responses of each connection at this many bytes a second.
    Bandwidth(u32),
    /// Holds the first request of every transaction (`AddPartitionsToTxn`) until the fault ends.
    HeldTransactions,
    /// Delays every commit (`EndTxn`) by 900 ms, which is long enough that the client could have
    /// retried it.
    SlowEndTxn,
    /// Closes the connection instead of delivering 5% of the responses. The requests have already
    /// taken effect.
    LostResponses,
    /// Closes the client's connection on 30% of the commits, and forwards the commit 300 to 1,500
    /// ms later, so that it reaches the broker after the client's retry.
    LateEndTxn,
    /// Closes the connection on every commit, and never forwards the commit.
    LostEndTxn,
    /// Closes a connection when it requests watermarks (`ListOffsets`) without naming this topic.
    WatermarksOnlyOf(&'static str),
}

/// The active faults and their counters, shared by all connections.
#[derive(Default)]
struct Faults {
    /// The active fault of each client, keyed by `client.id`.
    troubles: Mutex<HashMap<String, NetworkFault>>,
    held_transactions: AtomicUsize,
    late_commits: AtomicUsize,
    lost_commits: AtomicUsize,
    /// The topics whose transaction markers are being dropped.
    topics_losing_markers: Mutex<Vec<String>>,
    lost_markers: AtomicUsize,
}

/// Proxies for any number of brokers, with one shared set of faults. Use it with
/// [`Broker::behind_proxies`](crate::Broker::behind).
pub struct Proxy {
    runtime: Runtime,
    faults: Arc<Faults>,
}

impl Default for Proxy {
    fn default() -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        Self { runtime: runtime.unwrap(), faults: Arc::default() }
    }
}

impl Proxy {
    /// Starts a listener that forwards to the broker on port `broker`, and returns the listener's
    /// port.
    pub fn listen_for(&self, broker: u16) -> u16 {
        let listener = self.runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        let faults = Arc::clone(&self.faults);
        self.runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(Arc::clone(&faults).relay(client, broker));
            }
        });
        port
    }

    /// Applies a fault to the client with this `client.id` while `action` runs.
    pub fn with_fault<T>(
        &self,
        client: &str,
        fault: NetworkFault,
        action: impl FnOnce() -> T,
    ) -> T {
        self.faults.troubles.lock().insert(client.into(), fault);
        let result = action();
        self.faults.troubles.lock().remove(client);
        result
    }

    /// Drops the transaction markers for these topics, which leaves a hanging transaction. Kafka
    /// 4.4 does the same when a partition has no leader. The fault lasts until `action` has
    /// returned and at least one marker has been dropped. `topics` holds full names, with the
    /// prefix.
    pub fn lose_markers<T>(&self, topics: Vec<String>, action: impl FnOnce() -> T) -> T {
        let before = self.faults.lost_markers.load(SeqCst);
        *self.faults.topics_losing_markers.lock() = topics;
        let result = action();
        wait_until("a lost marker", || self.faults.lost_markers.load(SeqCst) > before);
        self.faults.topics_losing_markers.lock().clear();
        result
    }

    /// Returns how many requests [`NetworkFault::HeldTransactions`] has held so far.
    pub fn held_transactions(&self) -> usize {
        self.faults.held_transactions.load(SeqCst)
    }

    /// Returns how many commits [`NetworkFault::LateEndTxn`] has delivered late and a broker has
    /// answered.
    pub fn late_commits(&self) -> usize {
        self.faults.late_commits.load(SeqCst)
    }

    /// Returns how many commits [`NetworkFault::LostEndTxn`] has dropped.
    pub fn lost_commits(&self) -> usize {
        self.faults.lost_commits.load(SeqCst)
    }
}

/// Reads one request or response, including its four-byte length prefix.
async fn read_frame(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = from.read_u32().await?;
    let mut frame = length.to_be_bytes().to_vec();
    frame.resize(4 + length as usize, 0);
    from.read_exact(&mut frame[4..]).await?;
    Ok(frame)
}

/// Returns a request's `client.id`. In the frame, it follows the length (4 bytes), the API key (2),
/// the API version (2) and the correlation id (4), and has a two-byte length of its own.
fn client_id(request: &[u8]) -> String {
    let length = i16::from_be_bytes([request[12], request[13]]).max(0) as usize;
    String::from_utf8_lossy(&request[14..][..length]).into()
}

/// Returns the position at which `name` first occurs in the frame.
fn find(frame: &[u8], name: &str) -> Option<usize> {
    frame.windows(name.len()).position(|window| window == name.as_bytes())
}

/// Overwrites the first occurrence of `name` with a replacement of the same length, and returns the
/// bytes that follow it.
fn replace_name<'a>(frame: &'a mut [u8], name: &str, replacement: &str) -> Option<&'a mut [u8]> {
    let start = find(frame, name)?;
    let (found, rest) = frame[start..].split_at_mut(name.len());
    found.copy_from_slice(replacement.as_bytes());
    Some(rest)
}

impl Faults {
    /// Rewrites a `WriteTxnMarkers` request so that the affected topics have upper-case names. No
    /// such topics exist, so the broker writes no markers. Returns the original names.
    fn redirect_markers(&self, request: &mut [u8]) -> Vec<String> {
        let mut redirected = Vec::new();
        for topic in self.topics_losing_markers.lock().iter() {
            while replace_name(request, topic, &topic.to_uppercase()).is_some() {
                redirected.push(topic.clone());
            }
        }
        redirected
    }

    /// Rewrites the response to a redirected request, by restoring the topic names and clearing the
    /// errors. The transaction coordinator then treats the markers as written, and does not retry.
    fn report_markers_written(&self, response: &mut [u8], redirected: Vec<String>) {
        for topic in redirected {
            // The name is followed by the number of partitions plus one, in one byte. Each
            // partition then has 7 bytes: its index (4), its error code (2) and its empty tagged
            // fields (1).
            let rest = replace_name(response, &topic.to_uppercase(), &topic).unwrap();
            let count = usize::from(rest[0] - 1);
            for partition in rest[1..].chunks_mut(7).take(count) {
                partition[4..6].fill(0);
            }
            self.lost_markers.fetch_add(1, SeqCst);
        }
    }

    /// Applies the faults that affect every frame: returns an error for `Cut`, and waits for
    /// `Stall` and `Delay`. Then returns the client's active fault, so that the caller can apply
    /// the others.
    async fn apply_connection_fault(&self, client: &str) -> io::Result<Option<NetworkFault>> {
        loop {
            let fault = self.troubles.lock().get(client).copied();
            match fault {
                Some(NetworkFault::Cut) => return Err(io::ErrorKind::ConnectionReset.into()),
                Some(NetworkFault::Stall) => {
                    sleep(Duration::from_millis(rand::random_range(20..200))).await
                }
                Some(NetworkFault::Delay) => {
                    sleep(Duration::from_millis(rand::random_range(0..400))).await;
                    return Ok(fault);
                }
                _ => return Ok(fault),
            }
        }
    }

    /// Waits until the client's [`NetworkFault::HeldTransactions`] fault has ended.
    async fn hold_transaction(&self, client: &str) {
        self.held_transactions.fetch_add(1, SeqCst);
        while self.troubles.lock().get(client) == Some(&NetworkFault::HeldTransactions) {
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// Forwards frames between one client connection and the broker, until either side or a fault
    /// closes the connection.
    async fn relay(self: Arc<Self>, mut client: TcpStream, port: u16) -> io::Result<()> {
        let mut broker = TcpStream::connect(("127.0.0.1", port)).await?;
        [&client, &broker].iter().try_for_each(|stream| stream.set_nodelay(true))?;
        let (requests, mut to_client) = client.split();
        let (responses, mut to_broker) = broker.split();
        let mut requests = BufReader::new(requests);
        let mut responses = BufReader::new(responses);
        let mut request = read_frame(&mut requests).await?;
        let client_name = client_id(&request);
        // The topics that were redirected in the last request. A transaction coordinator has only
        // one request in flight at a time, so the next response belongs to that request.
        let redirected = Mutex::new(Vec::new());
        // Returns `Some` with a commit that is to be delivered late, or `None` to just disconnect.
        let forward_requests = async {
            loop {
                let fault = self.apply_connection_fault(&client_name).await?;
                if let Some(NetworkFault::WatermarksOnlyOf(topic)) = fault
                    && request[4..6] == LIST_OFFSETS
                    && find(&request, topic).is_none()
                {
                    return Ok(None);
                }
                if fault == Some(NetworkFault::HeldTransactions)
                    && request[4..6] == ADD_PARTITIONS_TO_TXN
                {
                    self.hold_transaction(&client_name).await;
                }
                match fault.filter(|_| request[4..6] == END_TXN) {
                    Some(NetworkFault::SlowEndTxn) => sleep(Duration::from_millis(900)).await,
                    Some(NetworkFault::LateEndTxn) if rand::random_bool(0.3) => {
                        return io::Result::Ok(Some(request));
                    }
                    Some(NetworkFault::LostEndTxn) => {
                        self.lost_commits.fetch_add(1, SeqCst);
                        return Ok(None);
                    }
                    _ => {}
                }
                if request[4..6] == WRITE_TXN_MARKERS {
                    *redirected.lock() = self.redirect_markers(&mut request);
                }
                to_broker.write_all(&request).await?;
                request = read_frame(&mut requests).await?;
            }
        };
        let forward_responses = async {
            loop {
                let mut response = read_frame(&mut responses).await?;
                self.report_markers_written(&mut response, std::mem::take(&mut redirected.lock()));
                match self.apply_connection_fault(&client_name).await? {
                    Some(NetworkFault::LostResponses) if rand::random_bool(0.05) => {
                        return io::Result::Ok(None);
                    }
                    Some(NetworkFault::Bandwidth(bytes_per_second)) => {
                        sleep(Duration::from_secs(response.len() as u64) / bytes_per_second).await;
                    }
                    _ => {}
                }
                to_client.write_all(&response).await?;
            }
        };
        let late_commit = tokio::select! {
            result = forward_requests => result?,
            result = forward_responses => result?,
        };
        let Some(commit) = late_commit else { return Ok(()) };
        // Disconnect the client so that it retries, and only then deliver the original commit.
        drop(client);
        sleep(Duration::from_millis(rand::random_range(300..1500))).await;
        broker.write_all(&commit).await?;
        read_frame(&mut broker).await?;
        self.late_commits.fetch_add(1, SeqCst);
        Ok(())
    }
}
