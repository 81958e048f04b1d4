//! Loading, emptying a feed, erasing a tenant and removing a collection.

use reqwest::Method;
use scrollgate_harness::{Call, Database, Mock, Node, Process, Replica, wait_until};
use serde_json::json;

use crate::{
    acme::{Acme, upserts},
    copy::{Copy, USERS},
    retention::delete,
};

on_both_logs!(
    an_emptied_feed_is_withheld_until_it_is_whole_again,
    an_erased_tenant_leaves_nothing_that_can_be_read,
    a_collection_that_is_made_again_inherits_nothing,
);

pub fn empty(acme: &Acme) {
    acme.admin(Method::DELETE, "/tenants/acme/feed/users").expect(202);
}

pub fn finish_loading(acme: &Acme) {
    acme.admin(Method::PUT, "/tenants/acme/feed/users/state")
        .json(&json!({ "loading": false }))
        .expect(202);
    wait_until("the feed", || acme.users("?cursor=now").reply().status == 200);
}

fn an_emptied_feed_is_withheld_until_it_is_whole_again(acme: &Acme) {
    acme.write(json!([{ "version": 9, "object": { "id": 1 } }, { "object": { "id": 2 } }]));
    let (old, mut stream) = (format!("?cursor={}", acme.replica().cursor), acme.stream("").open());
    stream.until_checkpoint();
    empty(acme);
    assert_eq!(acme.write(json!({ "version": 1, "object": { "id": 1 } }))["applied"], 1);
    assert_eq!(stream.text(), None);
    for path in
        ["/users", &format!("/users{old}"), "/users/digests", "/users/objects?id=1", "/_all"]
    {
        let refused = acme.feed(&acme.key, path).problem(503, "feed_loading", "keep your copy");
        assert!(refused.header("retry-after").is_some());
    }
    assert_eq!(
        acme.feed(&acme.key, "").expect(200).json(),
        json!({ "feeds": [{ "collection": "users", "loading": true }] })
    );
    assert_eq!(
        acme.admin(Method::GET, "/tenants/acme/feed/users").expect(200).lines()[1]["count"],
        1
    );

    finish_loading(acme);
    acme.users(&old).problem(410, "cursor_expired", "emptied");
    let new = acme.replica();
    assert_eq!((new.changes_read, new.sequence), (1, 3));
}

fn an_erased_tenant_leaves_nothing_that_can_be_read(acme: &Acme) {
    acme.write(upserts(0..3, 0));
    acme.write(json!({ "tenant": "other", "object": { "id": 1 } }));
    let old = acme.replica().cursor;
    empty(acme);
    acme.admin(Method::DELETE, "/tenants/acme").expect(202);
    acme.users("").expect(401);
    let tenants = || acme.admin(Method::GET, "/tenants").expect(200).json()["tenants"].take();
    wait_until("the erasure", || {
        tenants()
            == json!([{ "tenant": "other", "feeds": [{ "collection": "users", "count": 1 }] }])
    });
    let key = acme.new_key("acme");
    assert_eq!(Replica::of(acme, &key, "users").changes_read, 0);
    acme.feed(&key, &format!("/users?cursor={old}")).expect(410);
}

fn a_collection_that_is_made_again_inherits_nothing(acme: &Acme) {
    acme.write(json!({ "version": 9, "object": { "id": 1 } }));
    let remove = || acme.admin(Method::DELETE, "/collections/users");
    remove().problem(409, "not_empty", "acme");
    acme.write(delete(1));
    let (old, mut stream) = (format!("?cursor={}", acme.replica().cursor), acme.stream("").open());
    remove().expect(204);
    stream.wait_for_end();
    [remove(), acme.users("")].into_iter().for_each(|request| _ = request.expect(404));
    acme.post("", upserts(0..1, 0).to_string()).expect(400);

    acme.put_collection("users", json!({}));
    acme.users(&old).expect(410);
    assert_eq!(acme.write(json!({ "version": 1, "object": { "id": 1 } }))["applied"], 1);
    acme.users(&old).expect(410);
    assert_eq!(acme.replica().sequence, 1);
    empty(acme);
    remove().expect(204);
}

#[test]
fn a_loading_collection_holds_its_feeds_back_and_a_hint_follows_its_end() {
    let node =
        Node::start(|serve| _ = serve.env("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32"));
    let (acme, receiver) = (Acme::on(node.ready()), Mock::always(204));
    acme.write(upserts(0..3, 0));
    let mut stream = acme.stream("").open();
    Process::run(&mut acme.command(&["collection", "put", "users", "--loading"])).success();
    stream.wait_for_end();
    acme.users("").problem(503, "feed_loading", "filling");

    acme.admin(Method::POST, "/tenants/acme/hints")
        .json(&json!({ "url": receiver.url("/") }))
        .expect(201);
    receiver.request(0);
    acme.put_collection("users", json!({ "loading": false }));
    assert_eq!(receiver.request(1).header("scrollgate-collections"), "users");
    assert_eq!(acme.replica().objects.len(), 3);
}

#[test]
fn a_mirror_keeps_its_full_table_while_the_feed_is_sent_again() {
    let copy = Copy::of_users(Database::sqlite());
    let (mut mirror, before) = (copy.follow(), copy.database.objects("users"));
    empty(&copy.acme);
    // More than half, so that the guard against shrinking does not help.
    copy.acme.write(upserts(0..USERS - 100, 1));
    mirror.until("a refusal", |mirror| mirror.stderr().find("feed_loading"));
    assert_eq!(copy.database.objects("users"), before);
    copy.acme.write(upserts(0..USERS, 1));
    finish_loading(&copy.acme);
    mirror.until("the rebuild", |_| copy.equals_feed().then_some(()));
}
