//! Whether Linux considers the CPU's counter reliable.

use std::fs::File;
use std::io::Read;

const CURRENT: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
const AVAILABLE: &str = "/sys/devices/system/clocksource/clocksource0/available_clocksource";

/// The kernel's names for the counters that quanta reads, on x86-64 and AArch64.
const COUNTERS: [&str; 3] = ["tsc", "tsc-early", "arch_sys_counter"];
/// Name prefixes of hypervisor clocks. A guest may prefer one even if the counter is reliable.
const PARAVIRTUAL: [&str; 3] = ["kvm-clock", "hyperv_clocksource", "xen"];

/// If sysfs is unreadable, as in some sandboxes, the counter is not rejected.
pub(super) fn rejects_counter() -> bool {
    let (mut current, mut available) = ([0; 64], [0; 256]);
    read_file(CURRENT, &mut current).is_some_and(|current| {
        is_counter_rejected(current.trim(), || read_file(AVAILABLE, &mut available))
    })
}

fn is_counter_rejected<'a>(current: &str, available: impl FnOnce() -> Option<&'a str>) -> bool {
    let is_counter = |name: &str| COUNTERS.contains(&name);
    if PARAVIRTUAL.iter().any(|prefix| current.starts_with(prefix)) {
        // The kernel drops a counter from this list once it has marked it unstable.
        available().is_some_and(|names| !names.split_whitespace().any(is_counter))
    } else {
        !current.is_empty() && !is_counter(current)
    }
}

/// Reads into `buffer`, because a clock reading must not allocate. sysfs returns the whole value in
/// one read.
fn read_file<'a>(path: &str, buffer: &'a mut [u8]) -> Option<&'a str> {
    let len = File::open(path).ok()?.read(buffer).ok()?;
    str::from_utf8(&buffer[..len]).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counter_is_rejected_unless_the_kernel_or_its_hypervisor_could_use_it() {
        for (current, available, is_rejected) in [
            ("tsc", Some("tsc hpet acpi_pm \n"), false),
            ("arch_sys_counter", Some("arch_sys_counter \n"), false),
            ("hpet", Some("hpet acpi_pm \n"), true),
            ("hpet", Some("tsc hpet acpi_pm \n"), true),
            ("kvm-clock", Some("kvm-clock tsc acpi_pm \n"), false),
            ("kvm-clock", Some("kvm-clock acpi_pm \n"), true),
            ("hyperv_clocksource_tsc_page", Some("hyperv_clocksource_tsc_page tsc \n"), false),
            ("hyperv_clocksource_tsc_page", Some("hyperv_clocksource_tsc_page \n"), true),
            ("xen", None, false),
            ("", None, false),
        ] {
            assert_eq!(
                is_counter_rejected(current, || available),
                is_rejected,
                "{current} of {available:?}"
            );
        }
    }

    #[test]
    fn kernel_query_does_not_allocate() {
        assert_eq!(allocation_counter::measure(|| _ = rejects_counter()).count_total, 0);
    }

    #[test]
    fn clocksource_name_fits_buffer() {
        let whole = |path| std::fs::read_to_string(path).ok();
        assert_eq!(read_file(CURRENT, &mut [0; 64]), whole(CURRENT).as_deref());
    }
}
