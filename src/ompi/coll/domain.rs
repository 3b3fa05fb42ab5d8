//! The last-level cache and the NUMA node to which this rank is bound.

use crate::collective::Domain;
use once_cell::sync::OnceCell;
use rustix::thread::{CpuSet, sched_getaffinity};
use std::path::Path;

pub fn own_domain() -> Domain {
    static DOMAIN: OnceCell<Domain> = OnceCell::new();
    *DOMAIN.get_or_init(|| {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
        domain_of(Path::new("/sys/devices/system/cpu"), &cpus)
    })
}

fn domain_of(folder: &Path, cpus: &[usize]) -> Domain {
    let common = |number_of: fn(&Path) -> Option<u32>| {
        let mut numbers = cpus.iter().map(|cpu| number_of(&folder.join(format!("cpu{cpu}"))));
        let first = numbers.next().flatten();
        first.filter(|_| numbers.all(|number| number == first)).map_or(0, |number| number + 1)
    };
    Domain { cache: common(cache_of), node: common(node_of) }
}

/// A cache is known by the first processor that shares it.
fn cache_of(cpu: &Path) -> Option<u32> {
    let sharers = |index| std::fs::read_to_string(cpu.join(format!("cache/index{index}/shared_cpu_list"))).ok();
    sharers(3).or_else(|| sharers(2))?.split([',', '-', '\n']).next()?.parse().ok()
}

fn node_of(cpu: &Path) -> Option<u32> {
    cpu.read_dir().ok()?.flatten().find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_has_a_domain_only_if_all_of_its_processors_lie_in_it() {
        let folder = std::env::temp_dir().join(format!("ferrule-domains-{}", std::process::id()));
        for (cpu, sharers, node) in [(0, "0-1\n", 0), (1, "0-1\n", 0), (2, "2,6\n", 0), (3, "3\n", 1)] {
            let cache = folder.join(format!("cpu{cpu}/cache/index3"));
            std::fs::create_dir_all(&cache).unwrap();
            std::fs::write(cache.join("shared_cpu_list"), sharers).unwrap();
            std::fs::create_dir_all(folder.join(format!("cpu{cpu}/node{node}"))).unwrap();
        }
        let found = [&[0, 1][..], &[2], &[1, 2], &[2, 3], &[3], &[9], &[]].map(|cpus| domain_of(&folder, cpus));
        std::fs::remove_dir_all(folder).unwrap();
        assert_eq!(found.map(|each| (each.cache, each.node)), [(1, 1), (3, 1), (0, 1), (0, 0), (4, 2), (0, 0), (0, 0)]);
    }
}
