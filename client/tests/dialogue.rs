//! The client against a scheduler and a worker that the test plays itself, message by message.

use std::{collections::VecDeque, pin::pin, sync::Arc, time::Duration};

use futures::FutureExt;
use whimbrel_client::{
    Client, FailureKind, Secret, Settings, Status, Task,
    raw::{self, Until},
};
use whimbrel_protocol::{
    Address, Blob, ClientNumber, ClusterId, HoldId, Link, Listener, WorkerId, message::*, value::MESSAGE_PACK,
};

const INC: Task<(i64,), i64> = Task::new("inc");

fn secret() -> Secret {
    Secret::new("dialogue")
}

async fn accept(listener: &Listener) -> Link {
    let mut link = listener.accept().await.authenticate(&secret()).await.unwrap();
    link.reader.set_patience(Some(Duration::from_secs(20)));
    link
}

struct Scheduler {
    listener: Listener,
    cluster: ClusterId,
    link: Link,
    unread: VecDeque<FromClient>,
}

impl Scheduler {
    async fn start() -> (Self, Client) {
        let (listener, cluster) =
            (Listener::bind(&Address::fresh_inproc()).await.unwrap(), ClusterId::random());
        let connecting = Client::connect_with(listener.address(), secret(), Settings::default());
        let (link, client) = tokio::join!(Self::welcome(&listener, cluster, 0), connecting);
        let mut scheduler = Self { listener, cluster, link, unread: VecDeque::new() };
        assert_eq!(scheduler.hear().await, FromClient::CaughtUp);
        (scheduler, client.unwrap())
    }

    async fn welcome(listener: &Listener, cluster: ClusterId, received: u64) -> Link {
        let mut link = accept(listener).await;
        assert!(matches!(link.reader.recv().await.unwrap(), Hello::Client(_)));
        let welcome = ToClient::Welcome { cluster, number: ClientNumber(1), received, dashboard_link: None };
        link.writer.send(&vec![welcome]).await.unwrap();
        link
    }

    /// Drops the link, and welcomes the client back.
    async fn relink(self, received: u64) -> Self {
        drop(self.link);
        let link = Self::welcome(&self.listener, self.cluster, received).await;
        Self { link, unread: VecDeque::new(), ..self }
    }

    async fn hear(&mut self) -> FromClient {
        if self.unread.is_empty() {
            self.unread = self.link.reader.recv().await.unwrap();
        }
        self.unread.pop_front().unwrap()
    }

    async fn ops(&mut self) -> Vec<Op> {
        match self.hear().await {
            FromClient::Batch { ops, .. } => ops,
            other => panic!("{other:?} is no batch"),
        }
    }

    async fn say(&mut self, messages: &[ToClient]) {
        self.link.writer.send(messages).await.unwrap();
    }
}

fn seven() -> Blob {
    vec![MESSAGE_PACK, 7].into()
}

fn finished(hold: HoldId, worker: WorkerId, inline: Option<Blob>) -> ToClient {
    let result = ResultInfo { size_bytes: 2, resident: false, inline };
    ToClient::Finished { hold, task: hold.into(), worker, result }
}

async fn worker() -> (Listener, Contact) {
    let listener = Listener::bind(&Address::fresh_inproc()).await.unwrap();
    let contact = Contact { id: WorkerId::random(), address: listener.address().clone(), local: None };
    (listener, contact)
}

/// The next link to the worker, once it has asked for something.
async fn asked(listener: &Listener, contact: &Contact) -> Link {
    let mut link = accept(listener).await;
    assert_eq!(link.reader.recv::<DataRequest>().await.unwrap(), DataRequest::Identify);
    link.writer.send(&DataReply::Identity(contact.id)).await.unwrap();
    assert!(matches!(link.reader.recv().await.unwrap(), DataRequest::Get(..)));
    link
}

#[tokio::test]
async fn a_new_link_gets_missing_batches_then_caught_up_then_open_requests() {
    let (mut scheduler, client) = Scheduler::start().await;
    let _first = client.submit(INC, (1,));
    scheduler.hear().await;
    let _second = client.submit(INC, (2,));
    let synced = client.raw().sync();
    let (second, request) = (scheduler.hear().await, scheduler.hear().await);
    let mut scheduler = scheduler.relink(1).await;
    let again = [scheduler.hear().await, scheduler.hear().await, scheduler.hear().await];
    assert_eq!(again, [second, FromClient::CaughtUp, request.clone()]);
    let FromClient::Request { id, .. } = request else { panic!("{request:?} is no request") };
    scheduler.say(&[ToClient::Reply { id, reply: Ok(Reply::Done) }]).await;
    synced.await.unwrap();
}

#[tokio::test]
async fn a_scheduler_that_lost_durable_batches_ends_the_client() {
    let (mut scheduler, client) = Scheduler::start().await;
    let future = client.submit(INC, (1,));
    scheduler.hear().await;
    scheduler.say(&[ToClient::Durable(1)]).await;
    let _scheduler = scheduler.relink(0).await;
    assert_eq!(future.await.unwrap_err().kind(), Some(FailureKind::Disconnected));
}

#[tokio::test]
async fn a_shared_hold_is_sent_once_and_released_with_its_last_future() {
    let (mut scheduler, client) = Scheduler::start().await;
    let [first, second] = [1, 1].map(|x| client.options().pure(true).submit(INC, (x,)));
    let (id, key) = (first.raw().id(), first.key());
    drop(first);
    assert!(
        matches!(&scheduler.ops().await[..], [Op::Define { .. }, Op::Submit { rows, .. }] if rows.len() == 1)
    );
    assert_eq!(client.raw().lookup(&key).as_ref(), Some(second.raw()));
    drop(second);
    assert_eq!(scheduler.ops().await, [Op::Release(vec![id])]);
    assert_eq!(client.raw().lookup(&key), None);
}

#[tokio::test]
async fn a_cancelled_hold_ignores_late_notices_and_is_never_named_again() {
    let (mut scheduler, client) = Scheduler::start().await;
    let [cancelled, other] = [1, 2].map(|x| client.submit(INC, (x,)));
    scheduler.ops().await;
    cancelled.cancel();
    assert_eq!(scheduler.ops().await, [Op::Cancel { holds: vec![cancelled.raw().id()], force: false }]);
    scheduler
        .say(&[&cancelled, &other].map(|f| finished(f.raw().id(), WorkerId::random(), Some(seven()))))
        .await;
    assert_eq!(other.result().await.unwrap(), 7);
    assert_eq!(client.submit(INC, (&cancelled,)).status(), Status::Cancelled);
    cancelled.clone().detach();
    drop(cancelled);
    drop(client.raw().close());
    assert_eq!(scheduler.hear().await, FromClient::Goodbye);
}

#[tokio::test]
async fn waiting_for_an_unwatched_hold_asks_for_its_notices() {
    let (mut scheduler, client) = Scheduler::start().await;
    let core = client.raw();
    let function = core.define(Function::new(Runtime::Native, "f", Blob::default(), Blob::default()));
    let task = raw::NewTask {
        naming: raw::Naming::Unique,
        arguments: seven(),
        inputs: [].into_iter().collect(),
        watched: false,
    };
    let hold = core.submit(&function, &Arc::default(), task);
    scheduler.ops().await;
    let mut ended = pin!(raw::wait([&hold], Until::Any));
    assert_eq!(scheduler.ops().await, [Op::Watch(vec![hold.id()])]);
    assert_eq!(raw::block_on(ended.as_mut(), Some(Duration::from_millis(1))), None);
    scheduler.say(&[finished(hold.id(), WorkerId::random(), None)]).await;
    ended.await;
}

#[tokio::test]
async fn only_functions_without_a_handle_are_undefined() {
    let (mut scheduler, client) = Scheduler::start().await;
    let define = |n| {
        client.raw().define(Function::new(Runtime::Native, format!("f{n}"), Blob::default(), Blob::default()))
    };
    let _kept = define(0);
    (0..3_000).for_each(|n| drop(define(n)));
    let _synced = client.raw().sync();
    let mut defined = std::collections::BTreeMap::new();
    while let FromClient::Batch { ops, .. } = scheduler.hear().await {
        for op in ops {
            match op {
                Op::Define { id, function } => assert!(defined.insert(id, function.name.clone()).is_none()),
                Op::Undefine(id) => assert_ne!(defined.remove(&id).unwrap(), "f0"),
                other => panic!("{other:?} was not asked for"),
            }
        }
    }
    assert!(defined.len() <= 1_025, "{} are still defined", defined.len());
    assert_eq!(defined.values().filter(|name| *name == "f0").count(), 1);
}

#[tokio::test]
async fn arguments_past_the_frame_limit_fail_their_own_future() {
    let (mut scheduler, client) = Scheduler::start().await;
    let core = client.raw();
    let function = core.define(Function::new(Runtime::Native, "f", Blob::default(), Blob::default()));
    // Zeroes that are never touched take no memory.
    let tasks = [vec![0; 4 << 30].into(), seven()].map(|arguments| raw::NewTask {
        naming: raw::Naming::Unique,
        arguments,
        inputs: Default::default(),
        watched: true,
    });
    let holds = core.submit_many(&function, &Arc::default(), tasks.into());
    assert!(holds[0].failure().unwrap().message.contains("hint: scatter"));
    assert!(
        matches!(&scheduler.ops().await[..], [_, Op::Submit { rows, .. }] if rows[0].hold == holds[1].id())
    );
}

#[tokio::test]
async fn a_fetch_outlives_absence_a_broken_link_and_a_frozen_worker() {
    let (mut scheduler, client) = Scheduler::start().await;
    let ((first, a), (second, b)) = (worker().await, worker().await);
    let future = client.submit(INC, (6,));
    let hold = future.raw().id();
    let script = async {
        scheduler.say(&[ToClient::Peer(a.clone()), finished(hold, a.id, None)]).await;
        asked(&first, &a).await.writer.send(&DataReply::Values(vec![Fetched::Absent])).await.unwrap();
        drop(asked(&first, &a).await);
        let frozen = asked(&first, &a).await;
        scheduler.say(&[ToClient::PeerGone(a.id), ToClient::Pending(hold)]).await;
        scheduler.say(&[ToClient::Peer(b.clone()), finished(hold, b.id, None)]).await;
        let value = Fetched::Value(Body::Bytes(seven()));
        asked(&second, &b).await.writer.send(&DataReply::Values(vec![value])).await.unwrap();
        frozen
    };
    assert_eq!(tokio::join!(future, script).0.unwrap(), 7);
}

#[tokio::test]
async fn a_value_that_cannot_become_bytes_fails_the_fetch_but_not_the_task() {
    let (mut scheduler, client) = Scheduler::start().await;
    let ((listener, contact), future) = (worker().await, client.submit(INC, (6,)));
    let script = async {
        scheduler
            .say(&[ToClient::Peer(contact.clone()), finished(future.raw().id(), contact.id, None)])
            .await;
        let failed = Fetched::Failed(Failure::shared(FailureKind::Raised, "it will not pickle"));
        asked(&listener, &contact).await.writer.send(&DataReply::Values(vec![failed])).await.unwrap();
    };
    assert_eq!(tokio::join!(future.result(), script).0.unwrap_err().to_string(), "it will not pickle");
    assert_eq!(future.status(), Status::Finished);
}

#[test]
fn futures_end_with_the_runtime_of_their_link() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (_scheduler, client) = runtime.block_on(Scheduler::start());
    let future = client.submit(INC, (1,));
    drop(runtime);
    let error = future.now_or_never().unwrap().unwrap_err();
    assert_eq!(error.kind(), Some(FailureKind::Disconnected), "{error}");
}

#[test]
fn the_client_and_its_futures_can_be_used_in_spawned_tasks() {
    fn spawnable(_: impl Fn(Client) -> tokio::task::JoinHandle<()>) {}
    spawnable(|client| {
        tokio::spawn(async move {
            let futures = client.map(INC, [1, 2]);
            let _ =
                (client.gather(&futures).await, client.retry(&futures).await, client.why(&futures[0]).await);
            let _ = (
                client.replicate(&futures, None).await,
                client.scatter(&1).await,
                client.retire_workers(["a"]).await,
            );
            whimbrel_client::progress(&futures).await;
            whimbrel_client::wait(&futures).await;
            let _ = client.gather(futures).await;
        })
    });
}

#[tokio::test]
async fn a_held_key_is_not_silently_given_to_something_else() {
    let (_scheduler, client) = Scheduler::start().await;
    let named = client.options().key("x");
    let [first, same] = [1, 1].map(|x| named.submit(INC, (x,)));
    assert_eq!(client.raw().take_events(), []);
    let different = named.submit(INC, (2,));
    assert!(
        matches!(&client.raw().take_events()[..], [raw::Event::Warning(text)] if text.contains("the key x"))
    );
    assert!(first.raw() == same.raw() && first.raw() == different.raw());
    assert_eq!(named.scatter(&3).await.unwrap_err().kind(), Some(FailureKind::Refused));
}

#[tokio::test]
async fn a_forked_child_is_refused_instead_of_waiting_for_threads_that_it_lacks() {
    let (_scheduler, client) = Scheduler::start().await;
    let pending = client.submit(INC, (1,));
    // SAFETY: the child uses only the allocator and the client, and exits without unwinding.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let refused = [client.submit(INC, (2,)), pending].into_iter().all(|future| {
            future
                .now_or_never()
                .is_some_and(|outcome| outcome.is_err_and(|error| error.to_string().contains("forked")))
        });
        let closed = client.close().now_or_never().is_some();
        // SAFETY: it ends this process, and runs nothing of the parent's.
        unsafe { libc::_exit(i32::from(!(refused && closed))) };
    }
    let mut status = -1;
    // SAFETY: `status` outlives the call.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    assert_eq!(pending.status(), Status::Pending);
}
