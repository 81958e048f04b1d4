use std::sync::Arc;

use axum::{Json, extract::State};
use scrollgate_protocol::{Tally, Timestamp};
use scrollgate_view::{Evidence, Snapshot};
use scrollgate_web::{NoParameters, Problem, Query};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{Gateway, access::Admin};

const LISTED: usize = 10_000;

#[derive(Serialize, ToSchema)]
pub struct Damages {
    damage: Vec<Damage>,
}

#[derive(Serialize, ToSchema)]
struct Damage {
    lane: u32,
    collection: String,
    state: Stage,
    /// `null` if the lane's whole partition lacks its last records.
    tenant: Option<String>,
    #[schema(value_type = Option<String>, format = DateTime)]
    found_at: Option<Timestamp>,
    /// The feed's sequence by then.
    sequence: Option<u64>,
    /// The writer's checkpoint.
    recorded: Option<Sum>,
    /// What the objects added up to.
    found: Option<Sum>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Stage {
    /// It is being read from the log again.
    Rebuilding,
    /// The log itself is damaged.
    Quarantined,
    /// It is served again.
    Ended,
}

#[derive(Serialize, ToSchema)]
struct Sum {
    count: u64,
    checksum: String,
}

fn describe(snapshot: Snapshot, evidence: Evidence) -> scrollgate_store::Result<Damage> {
    let sum = |Tally { count, checksum }| Some(Sum { count, checksum: checksum.to_string() });
    Ok(Damage {
        lane: snapshot.lane_of(&evidence.id.feed.tenant),
        collection: evidence.id.feed.collection.to_string(),
        state: match snapshot.unchecked(&evidence.id)?.adds_up() {
            true => Stage::Ended,
            false if evidence.is_in_log => Stage::Quarantined,
            false => Stage::Rebuilding,
        },
        tenant: Some(evidence.id.feed.tenant.to_string()),
        found_at: Some(evidence.found_at),
        sequence: Some(evidence.sequence),
        recorded: sum(evidence.recorded),
        found: sum(evidence.found),
    })
}

/// Show the evidence of damage
#[utoipa::path(
    get, path = "/admin/damage", tag = "admin", security(("admin_token" = [])),
    responses((status = 200, body = Damages, description = "What this gateway has found, for up to 10,000 feeds.")),
)]
pub async fn list_damage(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    _: Query<NoParameters>,
) -> Result<Json<Damages>, Problem> {
    let mut damage = gateway.view.read(|snapshot| {
        let each = snapshot.evidence()?.take(LISTED).map(|evidence| describe(snapshot, evidence?));
        Ok(each.collect::<Result<Vec<_>, _>>()?)
    })?;
    for lane in 0..gateway.view.lanes() {
        damage.extend(gateway.view.status(lane).borrow().short.keys().map(|name| Damage {
            lane,
            collection: name.to_string(),
            state: Stage::Quarantined,
            tenant: None,
            found_at: None,
            sequence: None,
            recorded: None,
            found: None,
        }));
    }
    Ok(Json(Damages { damage }))
}
