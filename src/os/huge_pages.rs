//! The node's huge pages.

use std::{fs, io};

/// False where the administrator has turned transparent ones off.
pub fn are_allowed() -> bool {
    transparent_modes().is_ok_and(|modes| !modes.contains("[never]"))
}

/// Whether a program gets transparent ones without asking.
pub fn are_the_default() -> bool {
    transparent_modes().is_ok_and(|modes| modes.contains("[always]"))
}

fn transparent_modes() -> io::Result<String> {
    fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
}

/// Whether its pool has one to give.
pub fn any_free() -> bool {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let on_demand = read("/proc/sys/vm/nr_overcommit_hugepages").trim().parse();
    count_free(&read("/proc/meminfo"), on_demand.unwrap_or(0)).is_some_and(|free| free > 0)
}

/// `on_demand` is how many the kernel may add to the pool.
fn count_free(meminfo: &str, on_demand: u64) -> Option<u64> {
    let figure = |name| -> Option<u64> {
        let rest = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
        rest.trim().parse().ok()
    };
    let free = figure("HugePages_Free:")?.saturating_sub(figure("HugePages_Rsvd:")?);
    Some(free.saturating_add(on_demand.saturating_sub(figure("HugePages_Surp:")?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reserved_pages_are_not_free_and_those_made_on_demand_are() {
        let meminfo = "HugePages_Total:      10\nHugePages_Free:        5\n\
                       HugePages_Rsvd:        2\nHugePages_Surp:        1\n";
        assert_eq!(
            [0, 1, 3].map(|n| count_free(meminfo, n)),
            [3, 3, 5].map(Some)
        );
        assert_eq!(count_free("MemTotal: 1 kB\n", 0), None);
    }
}
