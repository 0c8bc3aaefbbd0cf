//! A job under random requests and faults: restarts that lose what was not durable, workers that die,
//! and an archive that is slow or full. `JOB_SEEDS` sets how many histories are played.

use std::collections::BTreeMap;

use whimbrel_protocol::{message::*, *};

use crate::job_world::{ROWS, World};

impl World {
    fn step(&mut self) {
        match self.random.u32(..200) {
            0..50 => self.work(),
            50..85 => self.serve_archive(),
            85..125 => self.commit(),
            125..140 => self.tick(),
            140..150 => self.start(),
            150..165 => self.attach(),
            165..173 => self.release(),
            173..183 => self.ask_for_rows(),
            183..186 => self.job_op(JobOp::Retry(self.job, None)),
            186..188 => self.change_function(),
            188..190 => self.job_op(JobOp::Cancel(self.job)),
            190..194 => self.kill_worker(),
            194..198 => self.restart(),
            _ => self.compact(),
        }
    }

    fn converge(&mut self) {
        self.faulty = false;
        for _ in 0..30 {
            while self.has_work() {
                self.work();
                self.serve_archive();
                self.commit();
            }
            self.tick();
        }
    }
}

fn play(seed: u64) {
    let mut world = World::new(seed);
    world.start();
    (0..400).for_each(|_| world.step());

    world.converge();
    world.start_all();
    world.converge();
    world.ask_for_rows();
    (0..ROWS).for_each(|_| world.attach());
    world.converge();
    assert_eq!(world.machine.jobs()[0].finished, u64::from(ROWS));
    assert_eq!(world.told.len(), ROWS as usize);
    assert!(world.holds.values().all(|(_, ended)| *ended), "a future never ended: {:?}", world.holds);

    world.job_op(JobOp::Forget(world.job));
    world.converge();
    world.say(FromClient::Goodbye);
    world.converge();
    world.machine.validate_empty().unwrap();
    assert_eq!((world.stored(), &world.archive), (0, &BTreeMap::<u64, Blob>::new()));
}

#[test]
fn a_finished_row_never_runs_again_or_changes_and_every_row_finishes() {
    for seed in 0..std::env::var("JOB_SEEDS").map_or(40, |seeds| seeds.parse().unwrap()) {
        assert!(std::panic::catch_unwind(|| play(seed)).is_ok(), "seed {seed} failed");
    }
}
