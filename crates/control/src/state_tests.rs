use scrollgate_protocol::Period;

use super::*;
use crate::{EndpointOptions, HintBody, KeyOptions};

/// Returns one record of each kind.
fn sample_records() -> [ControlRecord; 5] {
    let tenant: Tenant = "acme".parse().unwrap();
    let id = String::from("key_1");
    let collection = Collection {
        name: "users".parse().unwrap(),
        incarnation: 1,
        id_field: "id".into(),
        history: Period::hours(1),
        tombstone_retention: Period::forever(),
        loading: true,
        claim: None,
        private: false,
        privacy_changes: 0,
        projections: BTreeMap::new(),
        retired_projections: BTreeMap::new(),
        public_projection_changes: BTreeMap::new(),
        schema: None,
        schema_mode: crate::SchemaMode::Enforce,
    };
    let options = KeyOptions {
        label: Some("CRM".into()),
        collections: Some([collection.name.clone()].into()),
        expires_at: Some(Timestamp(2000)),
        history_from: Some(Timestamp(500)),
        ..KeyOptions::default()
    };
    let created_at = Timestamp(1000);
    let key =
        Key { id: id.clone(), tenant: tenant.clone(), hash: "ab".into(), created_at, options };
    let endpoint = Endpoint {
        id: "hint_1".into(),
        tenant: tenant.clone(),
        created_at,
        secret: "whsec_AAAA".into(),
        options: EndpointOptions {
            url: "https://example.com/hint".into(),
            collections: key.options.collections.clone(),
            body: HintBody::Json,
            key: Some(id.clone()),
            projection: None,
            omits_private: false,
        },
    };
    let revocation = ControlRecord::Revocation { tenant, id };
    let name = collection.name.clone();
    let removal = ControlRecord::Removal { name, incarnation: 1, last_settings: None };
    [
        ControlRecord::Collection(collection),
        ControlRecord::Key(key),
        revocation,
        ControlRecord::Endpoint(endpoint),
        removal,
    ]
}

#[test]
fn stored_format() {
    let stored = sample_records().map(|original| {
        let record = original.to_record();
        assert!(format::from_json_record::<ControlRecord>(&record).unwrap() == original);
        let value = record.value.unwrap();
        format!("{:?} {:?} {}", record.key, record.header, String::from_utf8_lossy(&value))
    });
    insta::assert_snapshot!(stored.join("\n"));
}

#[test]
fn stored_format_of_conditional_settings_and_recovery() {
    let [ControlRecord::Collection(collection), ..] = sample_records() else { unreachable!() };
    let conditional = ControlState::default().replace_settings(collection);
    let [level_1, mut level_2] = [1, 2].map(|level| conditional.to_record(level));
    // The rest of the key is random.
    level_2.key.truncate("collection/users/1/".len());
    let recovery = Recovery { complete_from: 7, is_pending: false }.to_record();
    insta::assert_snapshot!(format!("{level_1:?}\n{level_2:?}\n{recovery:?}"));
}

#[test]
fn stored_format_of_a_private_collections_removal() {
    let [ControlRecord::Collection(collection), ..] = sample_records() else { unreachable!() };
    let name = collection.name.clone();
    let last_settings = Collection { private: true, ..collection }.last_settings().map(Arc::new);
    let mut state = ControlState::default();
    state.apply(ControlRecord::Removal { name, incarnation: 1, last_settings });
    insta::assert_snapshot!(
        serde_json::to_string(&state.to_records()).unwrap(),
        @r#"[{"kind":"removal","name":"users","incarnation":1,"last_settings":{"name":"users","incarnation":1,"id_field":"id","history":"1h","tombstone_retention":"forever","loading":true,"private":true}}]"#
    );
}

#[test]
fn stored_format_of_a_claimed_collection() {
    let [ControlRecord::Collection(collection), ..] = sample_records() else { unreachable!() };
    let claim = Some(crate::SourceClaim { source: "app".parse().unwrap(), token: 7 });
    insta::assert_snapshot!(
        serde_json::to_string(&Collection { claim, ..collection }).unwrap(),
        @r#"{"name":"users","incarnation":1,"id_field":"id","history":"1h","tombstone_retention":"forever","loading":true,"claim":{"source":"app","token":7}}"#
    );
}

#[test]
fn stored_format_of_a_key_and_an_endpoint_with_a_projection() {
    let [_, ControlRecord::Key(mut key), _, ControlRecord::Endpoint(mut endpoint), _] =
        sample_records()
    else {
        unreachable!()
    };
    key.options.projection = "basic".parse().ok();
    endpoint.options.projection = "basic".parse().ok();
    endpoint.options.omits_private = true;
    let [key, endpoint] =
        [ControlRecord::Key(key), ControlRecord::Endpoint(endpoint)].map(|r| r.to_record());
    insta::assert_snapshot!(format!("{key:?}\n{endpoint:?}"));
}

#[test]
fn of_two_changes_based_on_the_same_settings_only_the_first_applies() {
    let [ControlRecord::Collection(original), ..] = sample_records() else { unreachable!() };
    let mut state = ControlState::default();
    state.apply_conditional(3, state.replace_settings(original.clone()));
    let [first, second] = ["a", "b"].map(|id_field| {
        state.replace_settings(Collection { id_field: id_field.into(), ..original.clone() })
    });
    state.apply_conditional(4, first);
    state.apply_conditional(5, second);
    assert_eq!(state.collections["users"].id_field, "a");
}

#[test]
fn after_a_recovery_a_change_need_not_have_seen_the_lost_settings() {
    let [ControlRecord::Collection(original), ..] = sample_records() else { unreachable!() };
    let mut state = ControlState::default();
    state.apply_conditional(3, state.replace_settings(original.clone()));
    state.apply_recovery(Recovery { complete_from: 5, is_pending: false });
    let changed = Collection { id_field: "new".into(), ..original };
    state.apply_conditional(9, ControlState::default().replace_settings(changed));
    assert_eq!(state.collections["users"].id_field, "new");
}

#[test]
fn the_newest_incarnation_wins_in_any_order() {
    let [ControlRecord::Collection(first), .., removal] = sample_records() else { unreachable!() };
    let second = Collection { incarnation: 2, ..first.clone() };
    let records = [ControlRecord::Collection(first), removal, ControlRecord::Collection(second)];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut state = ControlState::default();
        for index in order {
            state.apply(records[index].clone());
        }
        assert!(state.collections.live("users", 2).is_some(), "{order:?}");
    }
}

#[test]
fn an_old_endpoint_sees_private_collections_only_if_its_key_does() {
    let [_, ControlRecord::Key(key), _, endpoint, _] = sample_records() else { unreachable!() };
    for collections in [key.options.collections.clone(), None] {
        let mut state = ControlState::default();
        let options = KeyOptions { collections: collections.clone(), ..key.options.clone() };
        state.apply(ControlRecord::Key(Key { options, ..key.clone() }));
        state.apply(endpoint.clone());
        assert_eq!(state.endpoints["acme"][0].options.omits_private, collections.is_none());
    }
}

#[test]
fn a_revocation_wins_in_any_order() {
    let [_, key, revocation, ..] = sample_records();
    for order in [[&key, &revocation, &key], [&revocation, &key, &key]] {
        let mut state = ControlState::default();
        for record in order {
            state.apply(record.clone());
        }
        assert!(state.keys_by_hash.is_empty());
    }
}
