//! Of two policies that are set at once, the broker can list both and apply only one.

use dlx_retry::DeadLetterLayer;
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::site::{Site, policy};

impl Site {
    /// Leaves a policy as that accident does: stored, with no effect on any queue.
    async fn store_unapplied(&self, name: &str, priority: u32) {
        let key = self.policy_key(name);
        let policy = format!(
            r#"[{{<<"pattern">>, <<"parked$">>}}, {{<<"apply-to">>, <<"queues">>}},
                {{<<"definition">>, [{{<<"overflow">>, <<"reject-publish">>}}]}},
                {{<<"priority">>, {priority}}}]"#
        );
        let store = match self.is_at_least([3, 12]) {
            true => format!("rabbit_db_rtparams:set({key}, {policy})."),
            false => format!(
                "mnesia:dirty_write(rabbit_runtime_parameters, \
                 {{runtime_parameters, {{{key}}}, {policy}}})."
            ),
        };
        self.broker.ctl(&["eval", &store]).await.unwrap();
    }

    /// The reverse: it is no longer stored, but stays on its queues.
    async fn delete_unapplied(&self, name: &str) {
        let key = self.policy_key(name);
        let delete = match self.is_at_least([3, 12]) {
            true => format!("rabbit_db_rtparams:delete({key})."),
            false => format!("mnesia:dirty_delete(rabbit_runtime_parameters, {{{key}}})."),
        };
        self.broker.ctl(&["eval", &delete]).await.unwrap();
    }

    fn policy_key(&self, name: &str) -> String {
        format!(r#"<<"{}">>, <<"policy">>, <<"{name}">>"#, self.queue)
    }

    /// In a vhost of its own, where the broker reports that the parking lot expires.
    async fn expiring() -> Self {
        let (site, expires) = (Self::in_own_vhost().await, json!({ "expires": 600_000 }));
        site.govern_lot(expires.clone()).await;
        site.await_policy(&site.queue, "Q.parked", expires).await;
        site
    }
}

#[tokio::test]
async fn a_shield_that_the_broker_has_not_applied_is_set_again() {
    let site = Site::in_own_vhost().await;
    site.govern_lot(json!({ "expires": 600_000 })).await;
    let report = site.managed("check Q --json").await.exits(6).json();
    let shield = report["policies"][0]["name"].as_str().unwrap();
    site.store_unapplied(shield, 1).await;

    let found = site.managed("check Q").await.exits(6);
    found
        .says("a policy sets expires")
        .says(&format!("its policy should be '{shield}', but"));
    let applied = &site.fix().await["applied"][0];
    assert_eq!(
        (&applied["name"], &applied["priority"]),
        (&json!(shield), &json!(2))
    );
    let idle = json!({ "overflow": "reject-publish" });
    site.await_policy(&site.queue, "Q.parked", idle).await;
    site.is_sound().await;
}

#[tokio::test]
async fn someone_elses_policy_that_is_not_applied_protects_nothing() {
    let site = Site::in_own_vhost().await;
    site.store_unapplied("keep", 9).await;
    let found = site.managed("check Q").await.exits(0);
    found.says("its policy should be 'keep', but the broker has applied none");

    // That is the remedy, too.
    site.govern_lot(json!({ "expires": 600_000 })).await;
    site.is_sound().await;

    let site = Site::in_own_vhost().await;
    site.govern_lot(json!({ "expires": 600_000 })).await;
    site.store_unapplied("keep", 9).await;
    let found = site.managed("check Q").await.exits(6);
    found.says(&format!("the broker has applied '{}'", site.queue));
}

#[tokio::test]
async fn an_edit_or_a_deletion_that_the_broker_has_not_applied_is_a_danger_until_a_fix() {
    let mended = async |site: Site, problem: &str, definition: Value| {
        site.managed("check Q").await.exits(6).says(problem);
        let listed = site.look_up(&format!("policies/{}", site.queue));
        site.fix().await;
        site.await_policy(&site.queue, "Q.parked", definition).await;
        site.is_sound().await;
        assert_eq!(site.look_up(&format!("policies/{}", site.queue)), listed);
    };
    let (edited, deleted) = tokio::join!(Site::expiring(), Site::expiring());
    edited.store_unapplied(&edited.queue, 0).await;
    deleted.delete_unapplied(&deleted.queue).await;
    let idle = json!({ "overflow": "reject-publish" });
    tokio::join!(
        mended(edited, "no policy in force sets expires", idle),
        mended(deleted, "its policy should be none", json!({})),
    );
}

#[tokio::test]
async fn statistics_from_before_an_edit_are_no_danger() {
    let site = Site::expiring().await;
    site.govern_lot(json!({ "overflow": "reject-publish" }))
        .await;
    site.is_sound().await;
}

#[tokio::test]
async fn fixes_that_run_at_once_all_take_effect() {
    let site = Site::in_own_vhost().await;
    let vhost = &site.queue;
    let queues: Vec<_> = (0..6).map(|number| format!("work-{number}")).collect();
    for queue in &queues {
        let declared = DeadLetterLayer::declare(&site.url, queue.as_str(), policy());
        drop(declared.await.unwrap());
    }
    let broad = json!({
        "pattern": "parked$", "apply-to": "queues", "definition": { "expires": 600_000 },
    });
    for layer in ["policies", "operator-policies"] {
        let path = format!("{layer}/{vhost}/broad");
        site.put_policy(&path, broad.clone()).await;
    }

    let management = site.broker.management_url();
    let fixes = queues.iter().map(async |queue| {
        let line = format!("check {queue} --fix --yes --management {management}");
        site.dlx(&line).await.exits(0);
    });
    join_all(fixes).await;

    let idle = json!({ "overflow": "reject-publish", "delivery-limit": i32::MAX });
    for queue in &queues {
        let lot = format!("{queue}.parked");
        site.await_policy(vhost, &lot, idle.clone()).await;
    }
    let policies = site.look_up(&format!("policies/{vhost}"));
    assert_eq!(policies.as_array().unwrap().len(), 1 + queues.len());
}
