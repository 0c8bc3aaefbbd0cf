//! The scheduler's end of a worker's link, and the Rust functions that the tests run.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use rmpv::Value;
use whimbrel_protocol::{
    Address, Attempt, Blob, ClusterId, Dialer, FunctionId, KeySpec, Link, Listener, Secret, TaskId,
    message::{
        Assignment, Failure, FromWorker, Function, Hello, Input, Outcome, Precedence, Runtime, Source,
        ToWorker, WorkerHello,
    },
    value::{INPUT_EXTENSION, MESSAGE_PACK},
};
use whimbrel_worker::{Builder, Task, Worker, stop_requested};

const ADD: Task<(i64, i64), i64> = Task::new("add");
const PARSE: Task<(String,), i64> = Task::new("parse");
const PANIC: Task<(), ()> = Task::new("panic");
const UNTIL_STOPPED: Task<(), ()> = Task::new("until_stopped");
const REPEAT: Task<(String, usize), String> = Task::new("repeat");
const LENGTH: Task<(String,), usize> = Task::new("length");

pub(crate) fn secret() -> Secret {
    Secret::new("the secret of these tests")
}

pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("it never came about")
}

pub(crate) struct StandIn {
    listener: Listener,
    cluster: ClusterId,
}

impl StandIn {
    pub(crate) async fn new() -> Self {
        Self {
            listener: Listener::bind(&Address::tcp("127.0.0.1", 0)).await.unwrap(),
            cluster: ClusterId::random(),
        }
    }

    pub(crate) fn address(&self) -> &Address {
        self.listener.address()
    }

    pub(crate) fn dialer(&self) -> Dialer {
        Dialer::new(self.address().clone(), self.cluster, secret())
    }

    pub(crate) fn builder(&self) -> Builder {
        (Worker::builder(self.address()).secret(secret()).slots(1))
            .register(ADD, |(a, b)| Ok(a + b))
            .register(PARSE, |(text,)| Ok(text.parse()?))
            .register(PANIC, |()| panic!("on purpose"))
            .register(REPEAT, |(text, times)| Ok(text.repeat(times)))
            .register(LENGTH, |(text,)| Ok(text.len()))
            .register(UNTIL_STOPPED, |()| {
                while !stop_requested() {
                    std::thread::sleep(Duration::from_millis(1));
                }
                Ok(())
            })
    }

    pub(crate) async fn accept(&self) -> Result<Session, whimbrel_protocol::Error> {
        let mut link = soon(self.listener.accept()).await.authenticate(&secret()).await?;
        let Hello::Worker(hello) = link.reader.recv().await? else { panic!("not a worker") };
        Ok(Session { link, hello: *hello, unread: VecDeque::new() })
    }

    pub(crate) async fn welcome(&self) -> Session {
        let mut session = self.accept().await.unwrap();
        session.say([ToWorker::Welcome { cluster: self.cluster }]).await;
        session
    }

    pub(crate) async fn start(&self, builder: Builder) -> (Worker, Session) {
        let (worker, session) = tokio::join!(builder.start(), self.welcome());
        (worker.unwrap(), session)
    }
}

pub(crate) struct Session {
    pub(crate) link: Link,
    pub(crate) hello: WorkerHello,
    unread: VecDeque<FromWorker>,
}

pub(crate) fn encode(value: impl Into<Value>) -> Blob {
    let mut bytes = vec![MESSAGE_PACK];
    rmpv::encode::write_value(&mut bytes, &value.into()).unwrap();
    bytes.into()
}

pub(crate) fn input(position: u32) -> Value {
    Value::Ext(INPUT_EXTENSION, position.to_be_bytes().into())
}

/// Defines the function, and assigns one call of it.
pub(crate) fn call(
    task: u64,
    name: &str,
    arguments: Vec<Value>,
    inputs: Vec<(u64, Source)>,
) -> [ToWorker; 2] {
    let runtime = if name == "constant" { Runtime::Constant } else { Runtime::Native };
    let function = Arc::new(Function::new(runtime, name, Blob::default(), Blob::default()));
    let assignment = Assignment {
        task: TaskId(task),
        attempt: Attempt(0),
        key: KeySpec::Unique,
        function: FunctionId(0),
        arguments: if runtime == Runtime::Constant {
            encode(arguments[0].clone())
        } else {
            encode(arguments)
        },
        inputs: inputs.into_iter().map(|(task, source)| Input { task: TaskId(task), source }).collect(),
        precedence: Precedence(0, task),
        options: None,
        alone: false,
        expected_us: None,
        rank: None,
    };
    [ToWorker::Define { id: FunctionId(0), function }, ToWorker::Assign(assignment)]
}

impl Session {
    pub(crate) async fn say(&mut self, messages: impl IntoIterator<Item = ToWorker>) {
        self.link.writer.send_all(&Vec::from_iter(messages)).await.unwrap();
    }

    /// The next message that `pick` wants. Those before it are dropped.
    pub(crate) async fn next<T>(&mut self, mut pick: impl FnMut(FromWorker) -> Option<T>) -> T {
        let picking = async {
            loop {
                match self.unread.pop_front().map(&mut pick) {
                    Some(Some(picked)) => return picked,
                    Some(None) => {}
                    None => self.unread = self.link.reader.recv().await.unwrap(),
                }
            }
        };
        soon(picking).await
    }

    pub(crate) async fn hear(&mut self, wanted: FromWorker) {
        self.next(|message| (message == wanted).then_some(())).await;
    }

    pub(crate) async fn running(&mut self) {
        self.next(|message| matches!(message, FromWorker::Running { .. }).then_some(())).await;
    }

    pub(crate) async fn ended(&mut self) -> (u64, Outcome) {
        self.next(|message| match message {
            FromWorker::Ended { task, outcome, .. } => Some((task.0, outcome)),
            _ => None,
        })
        .await
    }

    /// The next task to end, which must have finished, and its value if that is small.
    pub(crate) async fn finished(&mut self) -> (u64, Option<Blob>) {
        match self.ended().await {
            (task, Outcome::Finished { result, .. }) => (task, result.inline),
            other => panic!("{other:?}"),
        }
    }

    pub(crate) async fn failure(&mut self) -> Arc<Failure> {
        match self.ended().await {
            (_, Outcome::Failed(failure)) => failure,
            other => panic!("{other:?}"),
        }
    }
}
