//! What only Linux has: control groups, free memory, and the allocation of a file's blocks.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{FallocateFlags, fallocate},
    io::Errno,
};

use crate::allocation;

/// How many tasks this process can run at once, by its CPU affinity, its control group's quota and
/// its Slurm allocation.
pub fn available_slots() -> u32 {
    // The standard library reads the affinity and both versions of control groups.
    let cpus = std::thread::available_parallelism().map_or(1, |count| count.get() as u64);
    allocation::cpus().unwrap_or(cpus).min(cpus).try_into().unwrap_or(u32::MAX)
}

/// The memory that this process may use: the machine's, or less where a control group or Slurm says so.
pub fn available_memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let machine_bytes = (system.totalram as u64).saturating_mul(system.mem_unit.into());
    own_groups()
        .iter()
        .map(|group| group.limit_bytes)
        .chain(allocation::memory_bytes())
        .fold(machine_bytes, u64::min)
}

/// How much more can be filled, by anyone, before the kernel kills something.
pub(crate) fn free_memory_bytes() -> u64 {
    let machine = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let machine_bytes = figure(&machine, "MemAvailable:").map_or(u64::MAX, |kibibytes| kibibytes << 10);
    own_groups().iter().map(Group::free_bytes).fold(machine_bytes, u64::min)
}

/// A control group that limits memory.
struct Group {
    folder: PathBuf,
    limit_bytes: u64,
}

impl Group {
    /// Cached files count as free, since the kernel drops them first.
    fn free_bytes(&self) -> u64 {
        let stat = fs::read_to_string(self.folder.join("memory.stat")).unwrap_or_default();
        let sum = |private, shared| Some(figure(&stat, private)? + figure(&stat, shared).unwrap_or(0));
        let used_bytes = sum("total_rss", "total_shmem").or_else(|| sum("anon", "shmem"));
        self.limit_bytes.saturating_sub(used_bytes.unwrap_or(0))
    }
}

/// The number after `name`, in a table with a name at the start of each line.
fn figure(table: &str, name: &str) -> Option<u64> {
    let mut rows = table.lines().map(str::split_whitespace);
    rows.find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

fn own_groups() -> Vec<Group> {
    groups(&fs::read_to_string("/proc/self/cgroup").unwrap_or_default(), Path::new("/sys/fs/cgroup"))
}

/// Those among a process's memory group and its ancestors that have a limit. Inside a container
/// only the last few of these folders exist.
fn groups(memberships: &str, root: &Path) -> Vec<Group> {
    let mut found = Vec::new();
    for (controllers, path) in memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"))
    {
        let (base, names): (PathBuf, &[&str]) = match controllers {
            "" => (root.into(), &["memory.max", "memory.high"]),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (root.join("memory"), &["memory.limit_in_bytes"])
            }
            _ => continue,
        };
        for folder in Path::new(path).ancestors().map(|path| base.join(path)) {
            let limits = names
                .iter()
                .filter_map(|name| fs::read_to_string(folder.join(name)).ok()?.trim().parse().ok());
            found.extend(limits.min().map(|limit_bytes| Group { folder, limit_bytes }));
        }
    }
    found
}

pub(crate) fn allocate(file: &File, size_bytes: u64) -> io::Result<()> {
    loop {
        return match fallocate(file, FallocateFlags::empty(), 0, size_bytes.max(1)) {
            Err(Errno::INTR) => continue,
            Err(Errno::OPNOTSUPP) => {
                let disk = rustix::fs::fstatvfs(file)?;
                let fits = disk.f_bavail.saturating_mul(disk.f_frsize) >= size_bytes;
                if fits { file.set_len(size_bytes) } else { Err(Errno::NOSPC.into()) }
            }
            allocated => Ok(allocated?),
        };
    }
}

pub(crate) fn punch_hole(file: &File, offset: u64, size_bytes: u64) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, size_bytes)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit and the free bytes of each group.
    fn read(memberships: &str, files: &[(&str, &str)]) -> Vec<(u64, u64)> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        groups(memberships, root.path()).iter().map(|group| (group.limit_bytes, group.free_bytes())).collect()
    }

    #[test]
    fn an_ancestor_limits_a_version_2_group() {
        let files = [
            ("job/step/memory.max", "max\n"),
            ("job/memory.max", "700\n"),
            ("job/memory.stat", "anon_thp 1\nanon 100\nfile 500\nshmem 50\n"),
            ("other/memory.max", "1\n"),
        ];
        assert_eq!(read("0::/job/step\n", &files), [(700, 550)]);
        assert_eq!(read("0::/job/step\n", &files[..1]), []);
    }

    #[test]
    fn a_container_finds_its_version_1_limit_at_the_root() {
        let files = [
            ("memory/memory.limit_in_bytes", "900\n"),
            ("memory/memory.stat", "rss 1\nshmem 1\ntotal_rss 200\ntotal_shmem 100\n"),
        ];
        assert_eq!(read("5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n", &files), [(900, 600)]);
    }
}
