//! Each mistake ends its own future or connection with its cause, and the cluster goes on.

use std::time::Duration;

use serde::{Serialize, Serializer, ser};
use whimbrel_client::{Client, Error, FailureKind, Secret, Settings, Task};
use whimbrel_protocol::{
    Address, ClientId, Link, frame,
    message::{ClientHello, Hello, ToClient},
};
use whimbrel_tests::tasks::*;

use crate::daemons::*;

#[tokio::test]
async fn a_failure_names_its_cause_and_reaches_only_its_consumers() {
    let cluster = Cluster::start().await;
    let (client, _worker) = (&cluster.client, cluster.worker("a").await);
    let failed = client.submit(FAIL, ("bad row",));
    let consumer = client.submit(INC, (client.submit(INC, (&failed,)),));
    let Err(Error::Task(failure)) = consumer.await else { panic!("the consumer did not fail") };
    assert_eq!((failure.kind, &failure.origin), (FailureKind::Raised, &Some(failed.key())));
    assert_failed(client.submit(INC, (&failed,)).await, FailureKind::Raised, "bad row");
    assert_failed(client.submit(PANIC, ("off the end",)).await, FailureKind::Raised, "off the end");
    let never = client.options().resource("nowhere", 1.0).submit(INC, (0,));
    assert_failed(client.gather([never, failed]).await, FailureKind::Raised, "bad row");
    assert_eq!(client.submit(INC, (1,)).await.unwrap(), 2);
    cluster.emptied().await;
}

#[tokio::test]
async fn a_task_or_key_that_does_not_exist_is_named() {
    let cluster = Cluster::start().await;
    let (client, _worker) = (&cluster.client, cluster.worker("a").await);
    let unknown = client.submit(Task::<(), i64>::new("subtract"), ());
    assert_failed(unknown.await, FailureKind::UnknownFunction, "subtract");
    let absent = client.future::<i64>("absent");
    assert_failed(client.submit(INC, (&absent,)).await, FailureKind::UnknownKey, "absent");
    assert_failed(absent.result().await, FailureKind::UnknownKey, "absent");
    assert_eq!(client.options().key("absent").submit(INC, (1,)).await.unwrap(), 2);
}

#[tokio::test]
async fn types_that_do_not_match_fail_one_future() {
    struct Even(i64);
    impl Serialize for Even {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            if self.0 % 2 == 0 {
                serializer.serialize_i64(self.0)
            } else {
                Err(ser::Error::custom("it is odd"))
            }
        }
    }

    let cluster = Cluster::start().await;
    let (client, _worker) = (&cluster.client, cluster.worker("a").await);
    assert_failed(
        client.submit(Task::<(String,), i64>::new("inc"), ("one",)).await,
        FailureKind::Raised,
        "inc",
    );
    let unreadable = client.submit(Task::<(i64,), Bird>::new("inc"), (1,)).await;
    assert!(matches!(&unreadable, Err(Error::Decode(message)) if message.contains("Bird")), "{unreadable:?}");

    let futures = client.map(Task::<(Even,), i64>::new("inc"), [0, 1, 2].map(Even));
    assert_eq!(client.gather([&futures[0], &futures[2]]).await.unwrap(), [1, 3]);
    assert_failed(client.submit(INC, (&futures[1],)).await, FailureKind::Refused, "it is odd");
    assert!(matches!(client.scatter(&Even(1)).await, Err(Error::Encode(_))));
    assert!(matches!(client.options().retries(1).scatter(&1).await, Err(Error::Refused(_))));
}

#[tokio::test]
async fn a_future_of_another_cluster_is_refused() {
    let (here, there) = (Cluster::start().await, Cluster::start().await);
    let foreign = there.client.submit(INC, (1,));
    assert_failed(
        here.client.submit(INC, (&foreign,)).await,
        FailureKind::Refused,
        &there.address.to_string(),
    );
    assert!(matches!(here.client.replicate([&foreign], None).await, Err(Error::Refused(_))));
}

#[tokio::test]
async fn retries_are_counted_and_can_be_asked_for_later() {
    let cluster = Cluster::start().await;
    let (client, log, _worker) = (&cluster.client, cluster.trace("log"), cluster.worker("a").await);
    assert_eq!(client.options().retries(2).submit(FLAKY, (&log.0, 2)).await.unwrap(), 3);
    let consumer = client.submit(INC, (client.submit(FLAKY, (&log.0, 4)),));
    assert_failed(consumer.result().await, FailureKind::Raised, "run 4 failed");
    client.retry([&consumer]).await.unwrap();
    assert_eq!(consumer.await.unwrap(), 6);
}

#[tokio::test]
async fn a_wrong_address_or_secret_comes_with_a_hint() {
    let cluster = Cluster::start().await;
    let connect = async |address: String, secret, connect_timeout| {
        let settings = Settings { connect_timeout, ..Settings::default() };
        Client::connect_with(address, secret, settings).await.unwrap_err().to_string()
    };
    let vacant = format!("unix://{}", cluster.trace("vacant").0.display());
    let error = connect(vacant.clone(), secret(), Duration::from_millis(50)).await;
    assert!(
        error.starts_with(&format!("nothing answers at {vacant}")) && error.contains("\nhint: "),
        "{error}"
    );
    // These two would never end if they were tried again.
    let error = connect("pigeon://loft".into(), secret(), Duration::MAX).await;
    assert!(error.contains("pigeon") && error.contains("\nhint: "), "{error}");
    let error = connect(cluster.address.to_string(), Secret::new("another"), Duration::MAX).await;
    assert!(error.contains("different secret") && error.contains("\nhint: "), "{error}");
}

fn head(message_bytes: u32, payload_bytes: u64) -> Vec<u8> {
    [&message_bytes.to_le_bytes()[..], &payload_bytes.to_le_bytes()].concat()
}

async fn assert_closes(address: &Address, hello: Option<Hello>, bytes: &[u8]) {
    let mut link = Link::connect(address, &secret()).await.unwrap();
    link.reader.set_patience(Some(Duration::from_secs(20)));
    if let Some(hello) = hello {
        link.writer.send(&hello).await.unwrap();
    }
    link.writer.write_raw(bytes).await.unwrap();
    for _ in 0..20 {
        if let Err(error) = link.reader.recv::<Vec<ToClient>>().await {
            return assert!(matches!(error, whimbrel_protocol::Error::Closed), "{error}");
        }
    }
    panic!("{address} goes on after {bytes:?}");
}

#[tokio::test]
async fn a_malformed_or_oversized_frame_closes_only_its_own_link() {
    let cluster = Cluster::start().await;
    let (client, _worker) = (&cluster.client, cluster.worker("a").await);
    let held = client.submit(REPEAT, ("x", 10_000));
    let worker = cluster.find("a").await.unwrap().spec.contact.address;
    let mut wrong_type = Vec::new();
    frame::encode(&1.5, &mut wrong_type).unwrap();
    for bytes in [wrong_type, [head(2, 0), vec![0xc1; 2]].concat(), head(u32::MAX, 0), head(1, u64::MAX)] {
        let hello = Hello::Client(ClientHello { id: ClientId::random(), resumes: None });
        assert_closes(&cluster.address, Some(hello), &bytes).await;
        assert_closes(&cluster.address, None, &bytes).await;
        assert_closes(&worker, None, &bytes).await;
    }
    assert_eq!(client.submit(LENGTH, (&held,)).await.unwrap(), 10_000);
    assert_eq!(held.await.unwrap().len(), 10_000);
}
