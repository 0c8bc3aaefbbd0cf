//! One real scheduler with a thousand real workers on loopback: its rate, and how a client fares
//! beside one that floods it and one that never reads. It prints a line of JSON for each.
//!
//!     cargo run --release -p whimbrel-benchmarks --bin crowd

use std::{
    env, fs,
    process::{ExitCode, Stdio},
    sync::Arc,
    time::{Duration, Instant},
};

use clap::{Parser, Subcommand};
use serde_json::{Value, json};
use tokio::{
    process::{Child, Command},
    time::sleep,
};
use whimbrel_client::{Client, Secret, Settings, Status, Task};
use whimbrel_protocol::{
    Address, Blob, ClientId, ClusterId, FunctionId, HoldId, KeySpec, Link, SchedulerFile,
    message::{ClientHello, FromClient, Function, Hello, Op, Row, Runtime, ToClient},
    raise_descriptor_limit, value,
};
use whimbrel_worker::{Registry, Worker};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const INC: Task<(i64,), i64> = Task::new("inc");
const NAP: Task<(u64,), ()> = Task::new("nap");
const PAGE: Task<(), String> = Task::new("page");
const CLIENT_MEMORY: &str = "256MiB";

/// Times a scheduler with many workers and unruly clients.
#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 1000)]
    workers: u32,
    #[command(subcommand)]
    part: Option<Part>,
}

#[derive(Subcommand)]
enum Part {
    #[command(hide = true)]
    Scheduler(Box<whimbrel_scheduler::Args>),
    #[command(hide = true)]
    Workers { address: Address, count: u32 },
    #[command(hide = true)]
    Flood { address: Address },
    #[command(hide = true)]
    Deaf { address: Address },
}

async fn workers(address: Address, count: u32) -> Outcome<()> {
    let registry = Registry::new()
        .register(INC, |(x,)| Ok(x + 1))
        .register(NAP, |(ms,)| {
            std::thread::sleep(Duration::from_millis(ms));
            Ok(())
        })
        .register(PAGE, |()| Ok("x".repeat(4000)));
    let mut workers = Vec::new();
    for _ in 0..count {
        workers.push(
            Worker::builder(&address).slots(1).memory_limit(None).registry(registry.clone()).start().await?,
        );
    }
    std::future::pending().await
}

/// Submits tasks of 50 ms as fast as it can, and keeps all that are not refused.
async fn flood(address: Address) -> Outcome<()> {
    let (client, mut kept) = (Client::connect(address).await?, Vec::new());
    loop {
        client.ready().await;
        let futures = client.map(NAP, [50; 4096]);
        if futures[0].status() == Status::Failed {
            sleep(Duration::from_millis(10)).await;
        }
        kept.extend(futures.into_iter().filter(|future| future.status() != Status::Failed));
    }
}

/// Asks for 2 GB of small results, and reads nothing after its welcome.
async fn deaf(address: Address) -> Outcome<()> {
    let mut link = Link::connect(&address, &Secret::new(&env::var("WHIMBREL_SECRET")?)).await?;
    link.writer.send(&Hello::Client(ClientHello { id: ClientId::random(), resumes: None })).await?;
    let Some(&ToClient::Welcome { number: client, .. }) = link.reader.recv::<Vec<ToClient>>().await?.first()
    else {
        return Err("there was no welcome".into());
    };
    let function = Arc::new(Function::new(Runtime::Native, PAGE.name(), Blob::default(), Blob::default()));
    let no_arguments = Blob::from(vec![value::MESSAGE_PACK, 0x90]);
    for number in 1..=125 {
        let row = |at| Row {
            hold: HoldId::new(client, number * 4000 + at),
            key: KeySpec::Unique,
            function: FunctionId(0),
            arguments: no_arguments.clone(),
            inputs: Default::default(),
            watched: true,
        };
        let define = Op::Define { id: FunctionId(0), function: function.clone() };
        let ops = vec![define, Op::Submit { options: Arc::default(), rows: (0..4000).map(row).collect() }];
        link.writer.send(&[FromClient::Batch { number, ops }][..]).await?;
    }
    std::future::pending().await
}

/// One task after another for a while, and the scheduler's memory meanwhile.
async fn watch(client: &Client, scheduler: &Child, beside: &str) -> Outcome<Value> {
    let status = format!("/proc/{}/statm", scheduler.id().ok_or("the scheduler has ended")?);
    let (began, mut trips, mut mebibytes) = (Instant::now(), Vec::new(), Vec::new());
    while began.elapsed().as_secs() < if beside == "nothing" { 2 } else { 12 } {
        let sent = Instant::now();
        if client.submit(INC, (1,)).await? != 2 {
            return Err("the answer is wrong".into());
        }
        trips.push(sent.elapsed().as_secs_f64() * 1e3);
        if began.elapsed().as_secs() as usize >= mebibytes.len() {
            let pages: u64 = fs::read_to_string(&status)?.split(' ').nth(1).ok_or("no size")?.parse()?;
            mebibytes.push(pages / 256);
        }
    }
    trips.sort_by(f64::total_cmp);
    Ok(json!({
        "beside": beside,
        "round_trip_ms": { "median": trips[trips.len() / 2], "longest": trips[trips.len() - 1] },
        "scheduler_mib_each_second": mebibytes,
    }))
}

async fn measure(count: u32) -> Outcome<()> {
    let (secret, program) = (ClusterId::random().to_string(), env::current_exe()?);
    let start = |arguments: &[&str]| {
        let mut command = Command::new(&program);
        command.args(arguments).env("WHIMBREL_SECRET", &secret).env("WHIMBREL_LOG", "error");
        command.stdout(Stdio::null()).kill_on_drop(true).spawn()
    };
    for beside in ["nothing", "flood", "deaf"] {
        let folder = tempfile::tempdir()?;
        let file = folder.path().join("scheduler.json");
        let flags = ["--port=0", "--no-dashboard", "--client-memory", CLIENT_MEMORY, "--scheduler-file"];
        let scheduler = start(&[&["scheduler"], &flags[..], &[&file.to_string_lossy()]].concat())?;
        let address = loop {
            match SchedulerFile::read(&file)? {
                Some(address) => break address.to_string(),
                None => sleep(Duration::from_millis(5)).await,
            }
        };
        let (began, _workers) = (Instant::now(), start(&["workers", &address, &count.to_string()])?);
        let client = Client::connect_with(&address, Secret::new(&secret), Settings::default()).await?;
        client.wait_for_workers(count).await?;
        let joined = began.elapsed();
        let _other = (beside != "nothing").then(|| start(&[beside, &address])).transpose()?;
        println!("{}", watch(&client, &scheduler, beside).await?);
        if beside == "nothing" {
            let (began, tasks) = (Instant::now(), 500_000);
            if !client.gather(client.map(INC, 0..tasks)).await?.into_iter().eq(1..=tasks) {
                return Err("the answer is wrong".into());
            }
            let rate = (tasks as f64 / began.elapsed().as_secs_f64()).round();
            let began = Instant::now();
            client.gather(client.map(NAP, vec![100; 20 * count as usize])).await?;
            let busy = 2.0 / began.elapsed().as_secs_f64();
            let joined = joined.as_secs_f64();
            println!(
                "{}",
                json!({ "workers": count, "seconds_to_join": joined, "map_per_second": rate, "busy_in_tasks_of_100_ms": busy })
            );
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    raise_descriptor_limit();
    let Options { workers: count, part } = Options::parse();
    if let Some(Part::Scheduler(args)) = part {
        return args.run();
    }
    let run = async {
        match part {
            Some(Part::Workers { address, count }) => workers(address, count).await,
            Some(Part::Flood { address }) => flood(address).await,
            Some(Part::Deaf { address }) => deaf(address).await,
            _ => measure(count).await,
        }
    };
    let outcome =
        tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| runtime.block_on(run));
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
