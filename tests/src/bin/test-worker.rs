//! A worker daemon that runs the tests' own tasks.

fn main() -> std::process::ExitCode {
    whimbrel_worker::main(whimbrel_tests::tasks::registry())
}
