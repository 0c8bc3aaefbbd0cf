//! Joining, losing and leaving a scheduler.

use std::{process::Stdio, time::Duration};

use rustix::process::{Pid, Signal, kill_process};
use whimbrel_protocol::{
    Address, Dialer, Link, Secret, TaskId,
    message::{FromWorker, ToWorker},
};
use whimbrel_worker::{Error, Worker};

use crate::stand_in::{StandIn, call, secret, soon};

fn close(refused: bool) -> [ToWorker; 1] {
    [ToWorker::Close { reason: "that name is taken".into(), refused }]
}

#[tokio::test]
async fn a_worker_answers_at_its_address_before_it_is_welcomed_and_ends_if_refused() {
    let scheduler = StandIn::new().await;
    let refusing = async {
        let mut link = scheduler.accept().await.unwrap();
        let contact = link.hello.spec.contact.clone();
        assert_eq!(contact.address.host(), Some("127.0.0.1"));
        Dialer::direct(&contact.address, contact.id, &secret()).await.unwrap();
        link.say(close(true)).await;
    };
    let (started, ()) = tokio::join!(scheduler.builder().start(), refusing);
    assert_eq!(started.unwrap_err().to_string(), "the scheduler refused this worker: that name is taken");
}

#[tokio::test]
async fn a_wrong_secret_fails_at_once_with_a_hint() {
    let scheduler = StandIn::new().await;
    let builder = scheduler.builder().secret(Secret::new("another")).death_timeout(None);
    let (started, _) = tokio::join!(soon(builder.start()), scheduler.accept());
    assert!(started.unwrap_err().hint().unwrap().contains("WHIMBREL_SECRET"));
}

#[tokio::test]
async fn a_worker_gives_up_after_its_death_timeout() {
    let builder = Worker::builder(Address::fresh_unix()).secret(secret());
    let error = soon(builder.death_timeout(Some(Duration::from_millis(100))).start()).await.unwrap_err();
    assert!(
        matches!(error, Error::NoScheduler { .. }) && error.to_string().contains("nothing answers"),
        "{error}"
    );
}

#[tokio::test]
async fn a_worker_rejoins_with_what_it_holds_and_runs() {
    let scheduler = StandIn::new().await;
    let (worker, mut link) = scheduler.start(scheduler.builder()).await;
    link.say(call(1, "add", vec![1.into(), 2.into()], vec![])).await;
    link.say(call(2, "until_stopped", vec![], vec![])).await;
    link.finished().await;
    link.running().await;
    link.link.writer.write_raw(&[0xff; 64]).await.unwrap();

    let mut link = scheduler.welcome().await;
    let inventory = &link.hello.inventory;
    assert!(link.hello.resumes.is_some() && link.hello.spec.contact.id == worker.id());
    assert_eq!((inventory.results[0].0, inventory.attempts[0].0), (TaskId(1), TaskId(2)));
    link.running().await;
}

#[tokio::test]
async fn a_malformed_request_closes_only_its_own_link() {
    let scheduler = StandIn::new().await;
    let (worker, _link) = scheduler.start(scheduler.builder()).await;
    let mut link = Link::connect(worker.address(), &secret()).await.unwrap();
    link.writer.send(&"no request").await.unwrap();
    assert!(soon(link.reader.recv::<()>()).await.is_err());
    Dialer::direct(worker.address(), worker.id(), &secret()).await.unwrap();
}

#[tokio::test]
async fn dropping_the_last_handle_says_goodbye() {
    let scheduler = StandIn::new().await;
    let (worker, mut link) = scheduler.start(scheduler.builder()).await;
    drop(worker);
    link.hear(FromWorker::Goodbye).await;
}

#[tokio::test]
async fn on_sigterm_the_program_asks_to_leave_and_exits_0_once_closed() {
    let scheduler = StandIn::new().await;
    let mut program = tokio::process::Command::new(env!("CARGO_BIN_EXE_whimbrel-worker"))
        .args([&scheduler.address().to_string(), "--nworkers", "2", "--name", "w", "--resources", "GPU=2"])
        .env("WHIMBREL_SECRET", "the secret of these tests")
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut links = [scheduler.welcome().await, scheduler.welcome().await];
    links.sort_by_key(|link| link.hello.spec.name.clone());
    assert_eq!(links.each_ref().map(|link| &link.hello.spec.name[..]), ["w-0", "w-1"]);
    assert_eq!(links[0].hello.spec.resources, [("GPU".to_owned(), 2.0)]);
    for link in &mut links {
        link.say(call(1, "constant", vec![1.into()], vec![])).await;
        link.finished().await;
    }

    kill_process(Pid::from_raw(program.id().unwrap() as i32).unwrap(), Signal::TERM).unwrap();
    for link in &mut links {
        link.hear(FromWorker::Leaving).await;
        link.say(close(false)).await;
    }
    assert!(soon(program.wait()).await.unwrap().success());
}
