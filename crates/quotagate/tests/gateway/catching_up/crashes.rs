//! A crash loses at most two seconds of a long budget that only memory counts.

use rustix::process::Signal;

use super::*;

#[tokio::test]
async fn counts_and_resets_survive_one_kill_after_another() {
    let mut fleet = Fleet::in_memory().await;
    fleet.spend().await;
    sleep(CRASH_LOSS).await;
    fleet.restart(0).await;
    fleet.assert_true_counts().await;

    fleet.reset(0).await;
    fleet.spend().await;
    sleep(CRASH_LOSS).await;
    fleet.restart(0).await;
    fleet.restart(0).await;
    fleet.assert_true_counts().await;
}

#[tokio::test]
async fn counts_survive_a_kill_while_a_stop_waits_for_an_open_stream() {
    let mut fleet = Fleet::in_memory().await;
    let (mut upload, body) = streamed();
    upload.send_data("first piece".into()).await.unwrap();
    let stream = fleet.nodes[0].post("/").caller("198.51.100.1").body(body).spawn();
    fleet.upstream.reached(1).await;
    fleet.spend().await;
    fleet.nodes[0].signal(Signal::TERM);
    sleep(CRASH_LOSS).await;
    assert!(fleet.nodes[0].is_running());
    stream.abort();
    fleet.restart(0).await;
    fleet.assert_true_counts().await;
}
