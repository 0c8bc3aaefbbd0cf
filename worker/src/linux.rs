//! What only Linux has: control groups, and the allocation of a file's blocks.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{FallocateFlags, fallocate},
    io::Errno,
};

/// How many tasks this process can run at once, by its CPU affinity and its control group's quota.
pub fn available_slots() -> u32 {
    // The standard library reads the affinity and both versions of control groups.
    std::thread::available_parallelism().map_or(1, |count| count.get().try_into().unwrap_or(u32::MAX))
}

/// The memory that this process may use: the machine's, or less where a control group says so.
pub fn available_memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let machine_bytes = (system.totalram as u64).saturating_mul(system.mem_unit.into());
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    group_memory_bytes(&groups, Path::new("/sys/fs/cgroup"))
        .map_or(machine_bytes, |bytes| bytes.min(machine_bytes))
}

/// The least limit of the process's memory group and its ancestors. Inside a container only the
/// last few of those paths exist.
fn group_memory_bytes(groups: &str, root: &Path) -> Option<u64> {
    let limit_files = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (base, names): (PathBuf, &[&str]) = match controllers {
            "" => (root.into(), &["memory.max", "memory.high"]),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (root.join("memory"), &["memory.limit_in_bytes"])
            }
            _ => return None,
        };
        let folders = Path::new(group).ancestors().map(move |group| base.join(group));
        Some(folders.flat_map(move |folder| names.iter().map(move |name| folder.join(name))))
    });
    limit_files.flatten().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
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

    fn limit(groups: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        group_memory_bytes(groups, root.path())
    }

    #[test]
    fn the_tightest_ancestor_limits_a_version_2_group() {
        let files =
            [("job/step/memory.max", "max\n"), ("job/memory.max", "700\n"), ("other/memory.max", "1\n")];
        assert_eq!(limit("0::/job/step\n", &files), Some(700));
        assert_eq!(limit("0::/job/step\n", &files[..1]), None);
    }

    #[test]
    fn a_container_finds_its_version_1_limit_at_the_root() {
        let groups = "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n";
        assert_eq!(limit(groups, &[("memory/memory.limit_in_bytes", "900\n")]), Some(900));
    }
}
