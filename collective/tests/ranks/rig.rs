//! A hub on a port of its own, and gangs whose ranks are threads.

use std::{
    sync::{Arc, Mutex},
    thread,
};

use tokio::runtime::Runtime;
use whimbrel_collective::{Communicator, Error};
use whimbrel_protocol::{
    Address, Digest, Listener, Secret,
    message::{GangToken, Hello, Rank, RankHost, RankSpec, Topology},
};
use whimbrel_scheduler::hub::Hub;

pub(crate) const TOPOLOGIES: [Topology; 2] = [Topology::Mesh, Topology::Star];

pub(crate) struct Rig {
    address: Address,
    runtime: Mutex<Option<Runtime>>,
    /// What the scheduler's machine would know.
    ended: Arc<Mutex<Vec<u32>>>,
}

fn secret() -> Secret {
    Secret::new("ranks")
}

impl Rig {
    pub(crate) fn new() -> Self {
        let rig = Self { address: Address::fresh_unix(), runtime: None.into(), ended: Arc::default() };
        rig.start_hub();
        rig
    }

    pub(crate) fn start_hub(&self) {
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(Listener::bind(&self.address)).unwrap();
        let (hub, ended) = (Arc::new(Hub::default()), self.ended.clone());
        runtime.spawn(async move {
            loop {
                let (incoming, hub, ended) = (listener.accept().await, hub.clone(), ended.clone());
                tokio::spawn(async move {
                    let mut link = incoming.authenticate(&secret()).await?;
                    let Hello::Hub(hello) = link.reader.recv().await? else { panic!("not a rank") };
                    hub.serve(link, hello, || async { Some(ended.lock().unwrap().clone()) }).await
                });
            }
        });
        *self.runtime.lock().unwrap() = Some(runtime);
    }

    pub(crate) fn kill_hub(&self) {
        self.runtime.lock().unwrap().take();
    }

    pub(crate) fn spec(&self, rank: u32, size: u32, topology: Topology) -> RankSpec {
        let host = RankHost { host: "127.0.0.1".into(), hostname: "here".into() };
        let place = Rank {
            token: GangToken(Digest(1, 2)),
            rank,
            size,
            local_rank: rank,
            local_size: size,
            hosts: vec![host; size as usize].into(),
            topology,
            framework: None,
        };
        RankSpec {
            place,
            devices: Vec::new(),
            worker: self.address.clone(),
            scheduler: self.address.clone(),
            secret: secret(),
        }
    }

    /// The result of each rank.
    pub(crate) fn gang<T: Send>(
        &self,
        size: u32,
        topology: Topology,
        function: impl Fn(&mut Communicator) -> T + Sync,
    ) -> Vec<T> {
        let run = |rank| {
            let result = function(&mut Communicator::new(&self.spec(rank, size, topology)));
            self.ended.lock().unwrap().push(rank);
            result
        };
        thread::scope(|scope| {
            let ranks: Vec<_> = (0..size).map(|rank| scope.spawn(move || run(rank))).collect();
            ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
        })
    }
}

/// Runs `function` in a gang of each size, in each topology.
pub(crate) fn in_gangs(sizes: &[u32], function: impl Fn(&mut Communicator) + Sync) {
    for topology in TOPOLOGIES {
        for &size in sizes {
            Rig::new().gang(size, topology, &function);
        }
    }
}

/// What a rank was told of another's end.
pub(crate) fn echo<T: std::fmt::Debug>(result: Result<T, Error>) -> String {
    match result {
        Err(Error::Peer(cause)) => cause.0,
        other => panic!("expected the end of a peer, got {other:?}"),
    }
}
