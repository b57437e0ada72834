//! Processes of `fragile_worker` on one queue.

use std::path::PathBuf;

use tokio::process::{Child, Command};

use crate::prelude::*;

pub(crate) struct Fleet<'a> {
    scene: &'a Scene,
    kind: &'static str,
    journal: PathBuf,
    _folder: tempfile::TempDir,
}

impl<'a> Fleet<'a> {
    pub(crate) async fn new(scene: &'a Scene, kind: &'static str) -> Self {
        let queue = match kind {
            "quorum" | "batch" | "two-queues" | "two-workers" | "two-services" => {
                Queue::new(&scene.queue)
            }
            "classic" => Queue::new(&scene.queue).classic(),
            _ if scene.inspect(&scene.queue).await.is_some() => Queue::existing(&scene.queue),
            _ => scene.adopted("quorum", []).await,
        };
        scene
            .start(Calls::default().failing(queue, policy("50ms")))
            .await
            .stop()
            .await;
        let folder = tempfile::tempdir().unwrap();
        Self {
            scene,
            kind,
            journal: folder.path().join("journal"),
            _folder: folder,
        }
    }

    pub(crate) fn spawn(&self) -> Child {
        let mut command = Command::new(env!("CARGO_BIN_EXE_fragile_worker"));
        command
            .args([self.scene.broker.url(), &self.scene.queue, self.kind])
            .arg(&self.journal);
        command
            .current_dir(self._folder.path())
            .kill_on_drop(true)
            .spawn()
            .unwrap()
    }

    pub(crate) async fn keep_one_running(&self) {
        loop {
            let status = self.spawn().wait().await.unwrap();
            assert_eq!(status.code(), None, "it should only ever be killed");
        }
    }

    pub(crate) fn journal(&self) -> Vec<String> {
        std::fs::read_to_string(&self.journal)
            .unwrap_or_default()
            .lines()
            .map(String::from)
            .collect()
    }
}
