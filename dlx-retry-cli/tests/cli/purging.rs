//! `purge`.

use std::collections::BTreeSet;
use std::ops::Range;

use dlx_retry::ParkingLot;
use dlx_retry::lapin::BasicProperties;
use dlx_retry::parking_lot::{Parked, Run};

use crate::site::{Site, until};

#[tokio::test]
async fn what_a_purge_saved_can_be_replayed() {
    let site = Site::new().await;
    site.park(0..9).await;
    site.dlx("purge Q --error declined --save saved.jsonl --yes")
        .await
        .exits(0)
        .says("Deleted 3 messages");
    assert_eq!(site.depth("Q.parked").await, 6);

    site.dlx("replay Q --from saved.jsonl --yes")
        .await
        .exits(0)
        .says("no longer parked: 3 of 3");
    assert_eq!(site.take_numbers("Q").await, [1, 4, 7]);
    assert_eq!(site.take_numbers("Q.parked").await, [0, 2, 3, 5, 6, 8]);
}

#[tokio::test]
async fn nothing_is_deleted_that_cannot_be_saved() {
    let site = Site::new().await;
    site.park(0..3).await;
    site.write("earlier.jsonl", "an earlier purge");
    site.dlx("purge Q --all --save earlier.jsonl --yes")
        .await
        .exits(2)
        .says("exists");
    assert_eq!(site.read("earlier.jsonl"), "an earlier purge");
    site.dlx("purge Q --all --save no/such/folder --yes")
        .await
        .exits(1)
        .says("cannot create");

    let mut lot = ParkingLot::open(site.broker.url(), &site.queue)
        .await
        .unwrap();
    let all = lot.select_all().await.unwrap();
    let disk_full = |_: &[Parked]| Err(std::io::ErrorKind::StorageFull.into());
    let error = lot.purge(all, Run::default(), disk_full).await.unwrap_err();
    assert!(error.to_string().contains("cannot save"));
    assert_eq!(lot.depth().await, Ok(3));
}

#[tokio::test]
async fn only_what_was_counted_is_deleted() {
    let site = Site::new().await;
    site.park(0..3).await;
    let mut lot = ParkingLot::open(site.broker.url(), &site.queue)
        .await
        .unwrap();
    let counted = lot.select(None, |_| true).await.unwrap();
    site.park(3..5).await;

    // On another task, which needs the future to be `Send`.
    let purge = async move { lot.purge(counted, Run::default(), |_| Ok(())).await };
    assert_eq!(tokio::spawn(purge).await.unwrap().unwrap().done, 3);
    assert_eq!(site.take_numbers("Q.parked").await, [3, 4]);
}

#[tokio::test]
async fn everything_means_nothing_that_is_parked_later_whatever_its_priority() {
    for (old, new) in [(Some(0), None), (None, Some(9))] {
        let site = Site::new().await;
        let park = async |numbers: Range<u32>, priority: Option<u8>| {
            let plain = BasicProperties::default;
            let properties = priority.map_or(plain(), |priority| plain().with_priority(priority));
            for number in numbers {
                let body = number.to_string();
                site.publish("", "Q.parked", properties.clone(), body.as_bytes())
                    .await;
            }
        };
        park(0..5, old).await;
        let mut lot = ParkingLot::open(&site.url, &site.queue).await.unwrap();
        let all = lot.select_all().await.unwrap();
        park(5..45, new).await;

        let purged = lot.purge(all, Run::default(), |_| Ok(())).await.unwrap();
        assert_eq!(purged.done, 5);
        let mut kept = site.take_numbers("Q.parked").await;
        kept.sort_unstable();
        assert_eq!(kept, Vec::from_iter(5..45));
    }
}

#[tokio::test]
async fn a_clone_of_a_replayed_selection_purges_nothing_even_with_the_same_id() {
    let site = Site::new().await;
    for body in [b"1", b"1", b"2"] {
        site.publish("", "Q.parked", BasicProperties::default(), body)
            .await;
    }
    let mut lot = ParkingLot::open(&site.url, &site.queue).await.unwrap();
    let first = lot.select(Some(1), |_| true).await.unwrap();
    let replayed = lot.replay(first.clone(), Run::default()).await.unwrap();
    let purged = lot.purge(first, Run::default(), |_| Ok(())).await.unwrap();
    assert_eq!((replayed.done, purged.done), (1, 0));
    assert_eq!(site.take_numbers("Q.parked").await, [1, 2]);
}

#[tokio::test]
async fn after_sigkill_each_message_is_saved_or_still_parked() {
    let site = Site::new().await;
    site.park(0..2500).await;
    let mut child = site.spawn("purge Q --all --save saved.jsonl --yes");
    let file = site.folder.path().join("saved.jsonl");
    until("some are saved", async || {
        file.metadata().is_ok_and(|file| file.len() > 0)
    })
    .await;
    child.kill().await.unwrap();

    let mut found = BTreeSet::from_iter(site.take_numbers("Q.parked").await);
    let saved = site.read("saved.jsonl");
    let saved = saved
        .lines()
        .filter_map(|line| Parked::from_json(line).ok());
    found.extend(saved.map(|message| {
        str::from_utf8(&message.body)
            .unwrap()
            .parse::<u32>()
            .unwrap()
    }));
    assert_eq!(found, (0..2500).collect());
}
