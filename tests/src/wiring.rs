//! Imports and reads exchanges and bindings through the management API.

use dlx_retry::Topology;
use serde_json::Value;

use crate::scene::Scene;
use crate::wait::until;

impl Scene {
    /// Imports the definitions that suit this broker, as an administrator would.
    pub async fn import(&self, mut topology: Topology) {
        if !self.has_ladder() {
            topology = topology.before_3_13_3();
        }
        let definitions = serde_json::from_str(&topology.definitions("/")).unwrap();
        self.manage("POST", "definitions", definitions).await;
    }

    /// The names of the exchanges that begin with the work queue's.
    pub async fn exchanges(&self) -> Vec<String> {
        let path = "exchanges/%2f?columns=name&disable_stats=true";
        let exchanges = self.manage("GET", path, Value::Null).await;
        let names = exchanges.as_array().unwrap().iter();
        names
            .map(|exchange| exchange["name"].as_str().unwrap().to_owned())
            .filter(|name| name.starts_with(&self.queue))
            .collect()
    }

    /// Where `Q.dlx` sends what died for this reason, each without the work queue's name and dot.
    pub async fn routes_for(&self, reason: &str) -> Vec<String> {
        self.routes("dlx", |binding| {
            let bound_for = binding["arguments"].get("x-last-death-reason");
            bound_for.is_none_or(|bound_for| bound_for == reason)
        })
        .await
    }

    /// Waits until that is this one place.
    pub async fn await_route(&self, reason: &str, destination: &str) {
        until(&format!("{reason} to lead to {destination}"), || async {
            (self.routes_for(reason).await == [destination]).then_some(())
        })
        .await;
    }

    /// As [`routes_for`](Self::routes_for), for the bindings of `Q.SUFFIX` that `wanted` picks.
    pub async fn routes(&self, suffix: &str, wanted: impl Fn(&Value) -> bool) -> Vec<String> {
        let path = format!("exchanges/%2f/{}/bindings/source", self.name(suffix));
        let bindings = self.manage("GET", &path, Value::Null).await;
        let bindings = bindings.as_array().unwrap().iter();
        bindings
            .filter(|binding| wanted(binding))
            .map(|binding| binding["destination"].as_str().unwrap())
            .map(|destination| destination.replace(&self.name(""), ""))
            .collect()
    }

    /// The refusals that lapin has logged for this queue's names.
    pub fn refusals(&self) -> Vec<String> {
        let mut lines = self.logs("Channel closed");
        lines.retain(|line| line.contains("ERROR"));
        lines
    }
}
