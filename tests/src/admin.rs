//! What an administrator does, through the management API.

use serde_json::{Value, json};

use crate::policy_lock;
use crate::scene::Scene;

/// `guest:guest`
const AUTHORIZATION: &str = "Basic Z3Vlc3Q6Z3Vlc3Q=";

impl Scene {
    /// Calls the management API, and gives its answer.
    pub async fn manage(&self, method: &'static str, path: &str, body: Value) -> Value {
        let _lock = policy_lock::acquire_for(&self.broker, path).await;
        let url = format!(
            "{}/api/{path}",
            self.broker.management_url().trim_end_matches('/')
        );
        let call = move || {
            let request = ureq::http::Request::builder()
                .method(method)
                .uri(&url)
                .header("authorization", AUTHORIZATION)
                .header("content-type", "application/json")
                .body(if body.is_null() {
                    String::new()
                } else {
                    body.to_string()
                });
            let agent = ureq::Agent::config_builder()
                .proxy(None)
                .build()
                .new_agent();
            let response = agent
                .run(request.unwrap())
                .unwrap_or_else(|error| panic!("{url}: {error}"));
            serde_json::from_str(&response.into_body().read_to_string().unwrap())
                .unwrap_or_default()
        };
        tokio::task::spawn_blocking(call).await.unwrap()
    }

    /// Makes an account with these configure, write and read patterns. Gives its URL.
    pub async fn account(
        &self,
        user: &str,
        password: &str,
        [configure, write, read]: [&str; 3],
    ) -> String {
        self.manage(
            "PUT",
            &format!("users/{user}"),
            json!({ "password": password, "tags": "" }),
        )
        .await;
        let permissions = json!({ "configure": configure, "write": write, "read": read });
        self.manage("PUT", &format!("permissions/%2f/{user}"), permissions)
            .await;
        format!(
            "amqp://{user}:{password}@127.0.0.1:{}/%2f",
            self.broker.port()
        )
    }

    /// Puts a policy on one queue.
    pub async fn set_policy(&self, queue: &str, definition: Value) {
        let policy = json!({ "pattern": format!("^{queue}$"), "apply-to": "queues", "definition": definition });
        self.manage("PUT", &format!("policies/%2f/{queue}"), policy)
            .await;
    }

    /// The names of the queues that begin with the work queue's.
    pub async fn queues(&self) -> Vec<String> {
        let queues = self
            .manage(
                "GET",
                "queues/%2f?columns=name&disable_stats=true",
                Value::Null,
            )
            .await;
        let names = queues
            .as_array()
            .unwrap()
            .iter()
            .map(|queue| queue["name"].as_str().unwrap());
        names
            .filter(|name| name.starts_with(&self.queue))
            .map(String::from)
            .collect()
    }
}
