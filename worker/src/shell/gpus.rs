//! Which GPUs are a worker's own, within those that its process may use.

use std::collections::BTreeSet;

use parking_lot::Mutex;

pub(crate) const VARIABLE: &str = "CUDA_VISIBLE_DEVICES";
/// More than any host has. A larger amount is only counted, and its tasks share these.
const MOST_DEVICES: usize = 1024;

/// The devices of this process's workers, by the scheduler that each has joined.
static TAKEN: Mutex<BTreeSet<(String, String)>> = Mutex::new(BTreeSet::new());

/// A worker's devices. No other worker of its cluster in this process has them until it is dropped.
pub(crate) struct Gpus {
    cluster: String,
    /// As `CUDA_VISIBLE_DEVICES` names them.
    pub(crate) devices: Vec<String>,
    /// Whether this process is known to have any, be they this worker's or not.
    pub(crate) any_here: bool,
}

impl Gpus {
    /// Takes the `declared` amount, or else the share that one of `sharers` has of what is there.
    /// `visible` is the value of `CUDA_VISIBLE_DEVICES`.
    pub(crate) fn take(
        cluster: String,
        declared: Option<f64>,
        sharers: u32,
        visible: Option<&str>,
    ) -> Result<Self, String> {
        let known = visible.map(listed).or_else(detected);
        let mut taken = TAKEN.lock();
        let is_free = |device: &String| !taken.contains(&(cluster.clone(), device.clone()));
        let share = known.as_ref().map_or(0, Vec::len).div_ceil(sharers.max(1) as usize);
        let wanted = declared.map_or(share, |amount| (amount.ceil() as usize).min(MOST_DEVICES));
        let devices: Vec<_> = match &known {
            Some(known) => known.iter().filter(|device| is_free(device)).take(wanted).cloned().collect(),
            None => (0u64..).map(|number| number.to_string()).filter(is_free).take(wanted).collect(),
        };
        if let Some(amount) = declared.filter(|_| devices.len() < wanted) {
            let (count, left) = (known.map_or(0, |known| known.len()), devices.len());
            let place =
                visible.map_or("this host has".into(), |visible| format!("{VARIABLE}={visible} names"));
            let others = if left < count {
                format!(", of which other workers here have {}", count - left)
            } else {
                String::new()
            };
            return Err(format!(
                "a worker cannot offer GPU={amount}: {place} {count}{others}; offer fewer, or start fewer workers"
            ));
        }
        taken.extend(devices.iter().map(|device| (cluster.clone(), device.clone())));
        let any_here = !devices.is_empty() || known.is_some_and(|known| !known.is_empty());
        Ok(Self { cluster, devices, any_here })
    }
}

impl Drop for Gpus {
    fn drop(&mut self) {
        TAKEN.lock().retain(|(cluster, device)| *cluster != self.cluster || !self.devices.contains(device));
    }
}

/// As CUDA reads the variable: indices or UUIDs, up to the first entry that is neither, such as `-1`.
fn listed(visible: &str) -> Vec<String> {
    let is_device =
        |entry: &&str| entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-");
    let mut seen = BTreeSet::new();
    let entries = visible.split(',').map(str::trim).take_while(is_device);
    entries.filter(|entry| seen.insert(*entry)).map(String::from).collect()
}

/// A container is given only its own device files, and CUDA numbers what it finds from 0.
fn detected() -> Option<Vec<String>> {
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|minor| minor.parse::<u32>().is_ok());
    let files = std::fs::read_dir("/dev").ok()?.flatten();
    let count = files.filter(|file| file.file_name().to_str().is_some_and(is_gpu)).count();
    (count > 0).then(|| (0..count).map(|number| number.to_string()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_is_read_up_to_its_first_entry_that_is_no_device() {
        assert_eq!(listed(" 3, 1,3 ,GPU-8932f937,-1,2"), ["3", "1", "GPU-8932f937"]);
        for none in ["", "-1", "NoDevFiles"] {
            assert!(listed(none).is_empty());
        }
    }

    #[test]
    fn workers_of_one_cluster_share_out_the_devices_and_give_them_back() {
        let take = |cluster: &str, declared| Gpus::take(cluster.into(), declared, 2, Some("4,5,7"));
        let (first, second) = (take("a", None).unwrap(), take("a", None).unwrap());
        assert_eq!([first.devices.join(","), second.devices.join(",")], ["4,5", "7"]);
        assert!(take("a", None).unwrap().devices.is_empty());
        assert_eq!(take("b", Some(3.0)).unwrap().devices, ["4", "5", "7"]);
        let refusal = take("a", Some(1.0)).err().unwrap();
        assert!(
            refusal.contains("CUDA_VISIBLE_DEVICES=4,5,7 names 3, of which other workers here have 3"),
            "{refusal}"
        );
        drop(first);
        assert_eq!(take("a", Some(0.5)).unwrap().devices, ["4"]);
    }
}
