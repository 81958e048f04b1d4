//! `GET /admin/damage`, which reports the feeds that failed their checksum, and truncated
//! partitions.

use std::sync::Arc;

use axum::{Json, extract::State, http::HeaderMap};
use scrollgate_log::format::is_projected;
use scrollgate_protocol::{Tally, Timestamp};
use scrollgate_view::{MismatchReport, Snapshot};
use scrollgate_web::{NoParameters, Problem, Query};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Gateway, access::Admin, shards::RequestOrigin};

/// The maximum number of feeds that one shard reports.
const MAX_REPORTS: usize = 10_000;

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Damages)]
pub struct DamageList {
    damage: Vec<DamageReport>,
}

/// A feed whose objects did not add up to the count and checksum that its writer recorded, or a
/// partition that has lost records.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Damage)]
struct DamageReport {
    lane: u32,
    collection: String,
    state: DamageState,
    /// What happened, in words.
    // A shard that runs the first release sends no cause.
    #[serde(default)]
    cause: String,
    /// The feed's tenant. It is `null` if the collection's whole partition in this lane has lost
    /// records. `found_at`, `sequence`, `recorded` and `found` are then `null` too.
    tenant: Option<String>,
    /// When the gateway found the mismatch.
    #[schema(value_type = Option<String>, format = DateTime)]
    found_at: Option<Timestamp>,
    /// The feed's sequence number when the mismatch was found.
    sequence: Option<u64>,
    /// The count and checksum that the writer recorded.
    recorded: Option<CountAndChecksum>,
    /// The count and checksum of the objects that the gateway had.
    found: Option<CountAndChecksum>,
}

/// The current state of a damaged feed.
///
/// - `rebuilding`: The gateway is reading the feed from the log again.
/// - `quarantined`: The log itself is damaged. The feed is not served, and an operator has to act.
/// - `ended`: The feed matches its checksum again, and is served.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Stage)]
enum DamageState {
    Rebuilding,
    Quarantined,
    Ended,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Sum)]
struct CountAndChecksum {
    count: u64,
    checksum: String,
}

fn to_report(
    snapshot: Snapshot,
    mismatch: MismatchReport,
) -> scrollgate_store::Result<DamageReport> {
    let to_json =
        |Tally { count, checksum }| CountAndChecksum { count, checksum: checksum.to_string() };
    let state = if snapshot.feed_unchecked(&mismatch.id)?.checksum_matches() {
        DamageState::Ended
    } else if mismatch.persists_after_rebuild {
        DamageState::Quarantined
    } else {
        DamageState::Rebuilding
    };
    let cause = if is_projected(mismatch.id.incarnation) {
        "the objects of one of the feed's projections do not add up to the checksum that its writer \
         recorded"
    } else {
        "the feed's objects do not add up to the checksum that its writer recorded"
    };
    Ok(DamageReport {
        lane: snapshot.lane_of(&mismatch.id.feed.tenant),
        collection: mismatch.id.feed.collection.to_string(),
        state,
        cause: cause.into(),
        tenant: Some(mismatch.id.feed.tenant.to_string()),
        found_at: Some(mismatch.found_at),
        sequence: Some(mismatch.sequence),
        recorded: Some(to_json(mismatch.recorded)),
        found: Some(to_json(mismatch.found)),
    })
}

/// List damaged feeds
///
/// The list contains what this gateway has found, and what one gateway of each other shard has
/// found, up to 10,000 feeds for each shard. A shard that does not respond is omitted.
#[utoipa::path(
    get, path = "/admin/damage", tag = "admin", security(("admin_token" = [])),
    responses((status = 200, body = DamageList, description = "The damage that has been found.")),
)]
pub async fn list_damage(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    origin: RequestOrigin,
    headers: HeaderMap,
    _: Query<NoParameters>,
) -> Result<Json<DamageList>, Problem> {
    let mut damage = gateway.view.read(|snapshot| {
        let reports = snapshot
            .mismatch_reports()?
            .take(MAX_REPORTS)
            .map(|mismatch| to_report(snapshot, mismatch?));
        Ok(reports.collect::<Result<Vec<_>, _>>()?)
    })?;
    // A truncated partition affects every tenant of its lane, so it is reported without a tenant.
    for lane in 0..gateway.view.lanes() {
        damage.extend(gateway.view.status(lane).borrow().losses().into_iter().map(
            |(name, loss)| DamageReport {
                lane,
                collection: name.to_string(),
                state: DamageState::Quarantined,
                cause: loss.to_string(),
                tenant: None,
                found_at: None,
                sequence: None,
                recorded: None,
                found: None,
            },
        ));
    }
    damage.retain(|report| gateway.shards.settings.holds(report.lane));
    let others = gateway.shards.get_status_from_others(origin, "/admin/damage", &headers).await;
    damage.extend(others.into_iter().flat_map(|(_, DamageList { damage })| damage));
    Ok(Json(DamageList { damage }))
}
