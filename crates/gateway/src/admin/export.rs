//! `GET /admin/export`, which streams the whole deployment as NDJSON. The format is described in
//! [`scrollgate_control::backup`].

use std::sync::Arc;

use axum::{
    Extension,
    body::Bytes,
    extract::State,
    http::{
        HeaderMap,
        header::{CACHE_CONTROL, CONTENT_TYPE},
    },
    response::IntoResponse,
};
use futures_util::{StreamExt, stream};
use scrollgate_control::{
    LoadingMark, SharedCatalog,
    backup::{ExportLine, JsonLine},
};
use scrollgate_log::ReadBarrier;
use scrollgate_protocol::{
    CollectionName, Cursor, Timestamp,
    limits::{KIB, OBJECT_BYTES},
    line::{self, Checkpoint, Framing},
};
use scrollgate_runtime::BoxError;
use scrollgate_view::{
    Error, FeedId, FeedState, Snapshot,
    scan::{FeedScan, LineSink, ScanStop, Selection},
};
use scrollgate_web::{EventSubject, NoParameters, Problem, ProblemBody, Query};
use tokio::{runtime::Handle, sync::mpsc};

use super::backup::AWAITS_IMPORT;
use crate::{Gateway, access::Admin, memory::one_chunk_at_a_time, shards::RequestOrigin};

/// The buffer is sent to the client whenever it reaches this size.
const CHUNK_BYTES: usize = 256 * KIB;
/// No valid line is longer than this, even if every character of its object is escaped.
const MAX_LINE_BYTES: usize = 4 * OBJECT_BYTES;

/// Export the deployment, without its cursors
///
/// Returns the file that `scrollgate export --without-cursors` saves: the collections, the latest change to every
/// object, the keys' hashes and the hint endpoints. It contains the hint endpoints' secrets.
///
/// The export is complete only if the `kind` of its last line is `end`, and no line has the `kind`
/// `failure`.
#[utoipa::path(
    get, path = "/admin/export", tag = "admin", security(("admin_token" = [])),
    responses(
        (
            status = 200, body = String, content_type = "application/x-ndjson",
            description = "The export, as one JSON object on each line.",
        ),
        (
            status = 429, body = ProblemBody, content_type = "application/problem+json",
            description = "This gateway is already sending four exports.",
        ),
    ),
)]
pub async fn export(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    _: Query<NoParameters>,
    origin: RequestOrigin,
    headers: HeaderMap,
) -> Result<impl IntoResponse, Problem> {
    let permit = Arc::new(gateway.quotas.memory.acquire_for_export().await?);
    let mark = gateway.control.mark_loading().await?;
    if gateway.control.awaits_import() {
        return Err(Problem::retry_later(AWAITS_IMPORT));
    }
    gateway.catch_up_with_own_lanes().await?;
    // An operator can also ask a shard directly, so each shard's part has an event of its own.
    let subject = (origin == RequestOrigin::OtherShard)
        .then(|| Extension(EventSubject::target(format!("shard/{}", gateway.shards.settings.own))));
    // The small channel makes the export wait for a slow client.
    let (sender, mut receiver) = mpsc::channel(1);
    let writer_permit = Arc::clone(&permit);
    let task = tokio::task::spawn_blocking(move || {
        // The writer continues until its next flush even if the client disconnects.
        let _permit = writer_permit;
        let catalog = gateway.control.catalog();
        let mut writer = ExportWriter { gateway, catalog, sender, buffer: Vec::new() };
        let result = match origin {
            RequestOrigin::Client => writer.write_all(&mark, &headers),
            RequestOrigin::OtherShard => writer.write_own_feeds(),
        };
        // The status has already been sent, so a failure can only be reported in the body.
        if let Err(error) = &result {
            ExportLine::Failure { detail: error.to_string() }.write_to(&mut writer.buffer);
        }
        writer.flush()?;
        // A gateway of release 0.1 does not look for a `failure` line in what it copies from another
        // shard, and would go on to write `end`. It does notice an aborted response.
        if origin == RequestOrigin::OtherShard { result } else { Ok(()) }
    });
    // An error or a panic of the task aborts the response, after the last chunk has been sent.
    let ending = stream::once(task).filter_map(async |result| {
        result.unwrap_or_else(|panic| Err(panic.into())).err().map(Err::<Bytes, BoxError>)
    });
    let chunks = stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok).chain(ending);
    Ok((
        [(CONTENT_TYPE, Framing::Ndjson.content_type()), (CACHE_CONTROL, "no-store")],
        subject,
        one_chunk_at_a_time(chunks, permit),
    ))
}

/// Produces one export. It runs on a blocking thread, and sends its output to the response body.
struct ExportWriter {
    gateway: Arc<Gateway>,
    /// The collections as they were when the export started.
    catalog: SharedCatalog,
    sender: mpsc::Sender<Bytes>,
    /// Holds only whole lines, so that a `failure` line can follow at any time.
    buffer: Vec<u8>,
}

impl ExportWriter {
    fn flush(&mut self) -> Result<(), BoxError> {
        Ok(self.sender.blocking_send(std::mem::take(&mut self.buffer).into())?)
    }

    fn write(&mut self, line: &ExportLine) -> Result<(), BoxError> {
        line.write_to(&mut self.buffer);
        self.flush_if_full()
    }

    fn flush_if_full(&mut self) -> Result<(), BoxError> {
        if self.buffer.len() >= CHUNK_BYTES { self.flush() } else { Ok(()) }
    }

    /// Writes the complete export, including the feeds of the other shards.
    fn write_all(&mut self, mark: &LoadingMark, headers: &HeaderMap) -> Result<(), BoxError> {
        let Gateway { control, shards, .. } = &*Arc::clone(&self.gateway);
        self.write(&ExportLine::start(&self.catalog, &control.all_keys()))?;
        for collection in self.catalog.clone().values() {
            self.write(&ExportLine::Collection((**collection).clone()))?;
        }
        self.write_own_feeds()?;
        for shard in shards.others(RequestOrigin::Client) {
            self.copy_shard(shard, headers).map_err(|error| format!("shard {shard}: {error}"))?;
        }
        self.check_collections(mark)?;
        // The control topic may have lost records while the feeds were being written.
        control.check_complete()?;
        let (keys, endpoints) = (control.all_keys(), control.all_endpoints(|_| true));
        control.check_complete()?;
        for active in keys {
            self.write(&ExportLine::Key(active.key.clone()))?;
        }
        let mut last_id = None;
        while let Some(key) = control.next_partner_key(last_id.as_deref())? {
            last_id = Some(key.id.clone());
            self.write(&ExportLine::PartnerKey(key))?;
        }
        for endpoint in endpoints {
            self.write(&ExportLine::Endpoint((*endpoint).clone()))?;
        }
        self.write(&ExportLine::End)
    }

    /// The file's first lines say which collections are loading. Fails if another one has been loading since
    /// `mark`, or has been removed, because an import would then serve a part of it as if it were complete.
    fn check_collections(&self, mark: &LoadingMark) -> Result<(), BoxError> {
        let control = &self.gateway.control;
        Handle::current().block_on(control.catch_up())?;
        let loaded = control.loaded_since(mark)?;
        for (name, collection) in self.catalog.iter() {
            if !collection.loading && !loaded.contains(&(name.clone(), collection.incarnation)) {
                return Err(format!(
                    "{name} was loading or was removed during the export; try again"
                )
                .into());
            }
        }
        Ok(())
    }

    /// Copies the feeds of another shard. Fails if that shard reports a failure, or if its response
    /// ends anywhere but after a whole feed.
    fn copy_shard(&mut self, shard: u32, headers: &HeaderMap) -> Result<(), BoxError> {
        let runtime = Handle::current();
        let response = runtime.block_on(self.gateway.shards.get(shard, "/admin/export", headers));
        let response = response.or(Err("it is unreachable"))?;
        if response.status() != 200 {
            return Err(format!("it answered {}", response.status()).into());
        }
        let mut body = response.into_body();
        let cut_short = "its response was cut short";
        let mut line = Vec::new();
        let mut is_within_feed = false;
        while let Some(chunk) = runtime.block_on(body.chunk()).or(Err(cut_short))? {
            let mut rest = &chunk[..];
            while let Some(newline) = memchr::memchr(b'\n', rest) {
                line.extend_from_slice(&rest[..=newline]);
                rest = &rest[newline + 1..];
                is_within_feed = match ExportLine::read(&line).or(Err("it sent an invalid line"))? {
                    Some(ExportLine::Failure { detail }) => return Err(detail.into()),
                    Some(_) => false,
                    None => true,
                };
                self.buffer.append(&mut line);
                self.flush_if_full()?;
            }
            line.extend_from_slice(rest);
            if line.len() > MAX_LINE_BYTES {
                return Err("it sent a line that is too long".into());
            }
        }
        if is_within_feed || !line.is_empty() { Err(cut_short.into()) } else { Ok(()) }
    }

    /// Writes the feeds of this shard, except those of removed collections and erased tenants.
    fn write_own_feeds(&mut self) -> Result<(), BoxError> {
        let gateway = Arc::clone(&self.gateway);
        let mut start_key = Vec::new();
        // Each feed is looked up in a new snapshot, so that none is held while the client is slow.
        while let Some((id, state)) =
            gateway.view.read(|snapshot| Ok(snapshot.feeds(&start_key)?.next().transpose()?))?
        {
            // Appending a zero byte produces the lowest key after this feed's.
            start_key = [id.key(), vec![0]].concat();
            let is_live = self.catalog.live(&id.feed.collection, id.incarnation).is_some();
            if is_live
                && !state.is_unused()
                && gateway.ensure_tenant_is_local(&id.feed.tenant).is_ok()
            {
                let name = format!("{} of {}", id.feed.collection, id.feed.tenant);
                self.write_feed(&id).map_err(|error| format!("{name}: {error}"))?;
            }
        }
        Ok(())
    }

    /// Writes the latest change to each of a feed's objects, followed by a line with the feed's
    /// count and checksum. An object that changes during the export can appear again, and its later
    /// line wins.
    fn write_feed(&mut self, id: &FeedId) -> Result<(), BoxError> {
        let gateway = Arc::clone(&self.gateway);
        let feed = id.feed.clone();
        let mut scan = FeedScan::new(feed.tenant.clone(), Selection::One(feed.collection.clone()));
        // With all history hidden, the scan returns only the latest change to each object.
        scan.history_from = Timestamp(u64::MAX);
        scan.ignores_loading = true;
        // The handler passed the read barrier for every lane before the export started.
        scan.barrier_passed(ReadBarrier::Watermark, self.catalog.clone());
        scan.begin_page(gateway.view.has_read_lease(&feed.tenant));
        loop {
            let step = gateway.view.read(|snapshot| {
                let state = snapshot.feed(id)?;
                let mut sink =
                    ExportSink { snapshot, id, state, buffer: &mut self.buffer, error: None };
                let stop = scan.step(snapshot, &self.catalog, Timestamp::now(), &mut sink)?;
                sink.error.map_or(Ok((stop, state.horizon.loading)), Err)
            });
            match step {
                Ok((ScanStop::Full | ScanStop::Yield, _)) => {
                    self.flush()?;
                    scan.begin_page(gateway.view.has_read_lease(&feed.tenant));
                }
                // An object may have been erased since the export started.
                Ok((ScanStop::NeedsBarrier(barrier @ ReadBarrier::Watermark), _)) => {
                    Handle::current().block_on(gateway.catch_up(&feed.tenant, barrier))?;
                    scan.barrier_passed(barrier, self.catalog.clone());
                }
                Ok((ScanStop::End(Checkpoint::Feed(tally)), loading)) => {
                    return self.write(&ExportLine::feed(feed, tally, loading));
                }
                Ok(_) => {
                    return Err(
                        "the feed was emptied or purged during the export; try again".into()
                    );
                }
                Err(Error::Unsettled) => Handle::current()
                    .block_on(gateway.catch_up(&feed.tenant, ReadBarrier::Watermark))?,
                Err(error) => return Err(error.into()),
            }
        }
    }
}

/// Receives a feed's lines from a scan, and rewrites them in the format that `/ingest` accepts.
struct ExportSink<'a> {
    snapshot: Snapshot<'a>,
    id: &'a FeedId,
    state: FeedState,
    buffer: &'a mut Vec<u8>,
    /// [`LineSink::push`] cannot fail, so an error is kept here until the scan step returns.
    error: Option<Error>,
}

impl ExportSink<'_> {
    /// Writes one line as a change. The version and revision come from the object's stored state,
    /// because a line contains neither the revision nor a version inherited from an earlier change.
    fn write(&mut self, rendered: &[u8]) -> Result<(), Error> {
        let line = line::Rendered::read(rendered).or(Err(Error::Damaged))?;
        let stored =
            self.snapshot.latest(&self.state, &line.object_id)?.ok_or(Error::Damaged)?.state;
        line.write_as_change(self.buffer, &self.id.feed, stored.version, stored.revision);
        Ok(())
    }
}

impl LineSink for ExportSink<'_> {
    fn has_capacity(&mut self, _: usize) -> bool {
        self.buffer.len() < CHUNK_BYTES
    }

    fn push(&mut self, _: &Cursor, _: Option<&CollectionName>, line: &[u8]) {
        if let Err(error) = self.write(line) {
            self.error = Some(error);
        }
    }
}
