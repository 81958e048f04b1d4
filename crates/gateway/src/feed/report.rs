//! `POST /feed/{collection}/report`, with which a consumer says what its copy adds up to.

use std::sync::Arc;

use axum::{
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use scrollgate_log::ReadBarrier;
use scrollgate_protocol::{ACCOUNT, CollectionName, Cursor, Tally, limits::MIB};
use scrollgate_view::{Error, FeedId, FeedState, scan::FeedScan};
use scrollgate_web::{Code, LargeJson, Path, Problem, Query};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    read_path::{AuthorizedRead, pass_barrier, resume},
    requested_feeds,
};
use crate::{
    Gateway,
    access::{Access, TenantHeader},
    consumers::Verdict,
    forwarding::ForwardedBody,
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ReportParameters {
    /// Only for `_all`: the same list of collections as in the read.
    collections: Option<String>,
}

/// What a consumer's copy held at a checkpoint. A report for one collection has `count` and `checksum`,
/// and a report for `_all` has `feeds` instead.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Report {
    /// The checkpoint's cursor.
    cursor: String,
    /// The number of objects in the copy.
    count: Option<u64>,
    /// The copy's checksum, as 32 hex digits.
    checksum: Option<String>,
    expected: Option<ReportedCheckpoint>,
    feeds: Option<Vec<FeedReport>>,
}

/// What a consumer's copy of one of an account's collections held.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct FeedReport {
    collection: String,
    /// The number of objects in the copy.
    count: u64,
    /// The copy's checksum, as 32 hex digits.
    checksum: String,
    expected: Option<ReportedCheckpoint>,
}

/// What the checkpoint stated. The copy is compared with this if the feed has changed since.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ReportedCheckpoint {
    count: u64,
    checksum: String,
}

/// The validated part of a report that is about one collection.
struct Claim {
    collection: String,
    copy: Tally,
    expected: Option<Tally>,
}

impl Claim {
    fn new(report: FeedReport) -> Result<Self, Problem> {
        let FeedReport { collection, count, checksum, expected } = report;
        let expected = expected.map(|stated| tally(stated.count, &stated.checksum)).transpose()?;
        Ok(Self { collection, copy: tally(count, &checksum)?, expected })
    }

    /// Returns whether the copy was correct at `cursor`, or `None` if there is nothing to compare it with.
    fn is_correct(&self, cursor: &Cursor, feed: &FeedState) -> Option<bool> {
        let expected = if feed.head <= cursor.after { feed.tally } else { self.expected? };
        Some(self.copy == expected)
    }
}

fn tally(count: u64, checksum: &str) -> Result<Tally, Problem> {
    let is_valid = checksum.len() == 32 && checksum.bytes().all(|byte| byte.is_ascii_hexdigit());
    let checksum = checksum.parse().ok().filter(|_| is_valid);
    let invalid = || Code::InvalidRequest.because("a checksum must be 32 hexadecimal digits");
    Ok(Tally { count, checksum: checksum.ok_or_else(invalid)? })
}

impl Report {
    /// Validates the report for the path's last segment, `name`.
    fn into_claims(self, name: &str) -> Result<Vec<Claim>, Problem> {
        let feeds = match self {
            Self { count: None, checksum: None, expected: None, feeds: Some(feeds), .. }
                if name == ACCOUNT =>
            {
                feeds
            }
            Self {
                count: Some(count), checksum: Some(checksum), expected, feeds: None, ..
            } if name != ACCOUNT => {
                vec![FeedReport { collection: name.into(), count, checksum, expected }]
            }
            _ => {
                return Err(Code::InvalidRequest.because(
                    "a report has `cursor` and either `count` and `checksum`, for one collection, \
                     or `feeds`, for _all",
                ));
            }
        };
        feeds.into_iter().map(Claim::new).collect()
    }
}

/// Report on your copy
///
/// Tells the provider how many objects your copy had at a checkpoint, and their checksum, whether or not
/// they matched. Send it after your first checkpoint, whenever the result of your comparison changes,
/// otherwise at most every 10 s, and once more before you exit. A report never affects a read.
#[utoipa::path(
    post, path = "/feed/{collection}/report", tag = "feed", security(("key" = [])),
    params(
        (
            "collection" = String, Path,
            description = "The collection's name, or `_all` for the whole account.",
        ),
        ReportParameters, TenantHeader,
    ),
    request_body = Report,
    responses((status = 204, description = "The report was accepted.")),
)]
pub async fn report_copy(
    State(gateway): State<Arc<Gateway>>,
    access: Access,
    Path(name): Path<String>,
    Query(ReportParameters { collections }): Query<ReportParameters>,
    LargeJson(report): LargeJson<Report, MIB>,
) -> Result<Response, Problem> {
    if let Err(for_other_shard) = gateway.ensure_tenant_is_local(&access.tenant) {
        let body = serde_json::to_vec(&report).expect("a report has only string keys");
        return Ok((axum::Extension(ForwardedBody(body.into())), for_other_shard).into_response());
    }
    let requested = requested_feeds(&name, collections.as_deref())?;
    let read = AuthorizedRead::new(gateway, access, requested).await?;
    let cursor = report.cursor.parse().map_err(|error| Code::InvalidCursor.because(error))?;
    let mut scan = read.scan();
    resume(&mut scan, cursor)?;
    let claims = report.into_claims(&name)?;
    if let Some(observer) = read.observer() {
        pass_barrier(read.gateway(), &read.access().tenant, ReadBarrier::Watermark).await?;
        if let Some(verdicts) = judge(&read, &scan, &claims)? {
            observer.reported(cursor, verdicts);
        }
    }
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// Returns a verdict for each claim that can be checked, or `None` if the cursor has expired.
///
/// A claim about a collection that the read does not cover is ignored, like one about a collection that
/// does not exist. The response therefore reveals nothing about hidden collections.
fn judge(
    read: &AuthorizedRead,
    scan: &FeedScan,
    claims: &[Claim],
) -> Result<Option<Vec<(CollectionName, Verdict)>>, Error> {
    let Gateway { view, control, .. } = &**read.gateway();
    let catalog = control.catalog();
    view.read(|snapshot| {
        if !scan.can_continue(snapshot, &catalog)? {
            return Ok(None);
        }
        let mut verdicts = Vec::new();
        for claim in claims {
            if let Some(collection) = catalog.get(&*claim.collection)
                && scan.selection.covers(&collection.name)
                && let Some(id) = FeedId::read_by(read.access(), collection)
                && let Some(is_correct) = claim.is_correct(&scan.cursor, &snapshot.feed(&id)?)
            {
                let verdict = Verdict { incarnation: id.incarnation, is_correct };
                verdicts.push((id.feed.collection, verdict));
            }
        }
        Ok(Some(verdicts))
    })
}
