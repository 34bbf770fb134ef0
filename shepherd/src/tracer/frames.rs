//! Cuts a debugger's backtrace down to what tells ranks apart.

const MAX_FRAMES: usize = 48;
const MAX_NAME_CHARS: usize = 160;
const UNKNOWN: &str = "?";

/// Returns the functions from `main` down to the first MPI call, outermost first. Deeper frames are
/// dropped, since they change from one instant to the next.
pub fn read(output: &str) -> Vec<String> {
    let mut frames: Vec<String> = output.lines().filter_map(function).rev().collect();
    frames.drain(..frames.iter().position(|name| name == "main").unwrap_or(0));
    if let Some(call) = frames.iter().position(|name| name.starts_with("MPI_")) {
        frames.truncate(call + 1);
    }
    // Ranks differ in how deep a recursion is, and an inlined wrapper has the name of what it wraps.
    frames.dedup();
    frames.split_off(frames.len().saturating_sub(MAX_FRAMES))
}

/// Returns the function that a line names. eu-stack writes `#0  0xADDRESS NAME`, and gdb writes `#0
/// [0xADDRESS in ]NAME (ARGUMENTS) ...`.
fn function(line: &str) -> Option<String> {
    let rest = line.strip_prefix('#')?.trim_start_matches(|c: char| c.is_ascii_digit()).trim();
    let rest = rest
        .strip_prefix("0x")
        .map_or(rest, |rest| rest.trim_start_matches(|c: char| c.is_ascii_hexdigit()).trim());
    let name = rest.strip_prefix("in ").unwrap_or(rest).split(" (").next()?.split('@').next()?;
    let name = ["__GI___libc_", "__GI___", "__libc_", "__"]
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix))
        .filter(|_| !name.starts_with("__libc_start"))
        .unwrap_or(name);
    let name = name.strip_prefix('P').filter(|name| name.starts_with("MPI_")).unwrap_or(name);
    Some(if matches!(name, "" | "??") {
        UNKNOWN.to_owned()
    } else {
        name.chars().take(MAX_NAME_CHARS).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_debuggers_give_the_same_frames() {
        let eu_stack = "TID 7:\n#0  0x00007f10 epoll_wait\n#1  0x00007f20 PMPI_Barrier\n#2  0x00005510\n#3  0x00005520\n\
            #4  0x00005530 main\n#5  0x00007f30 __libc_start_main@@GLIBC_2.34\n";
        let gdb = "0x00007f10 in epoll_wait () from libc\n#0  epoll_wait (fd=3) at x.c:1\n#1  0x00007f20 in MPI_Barrier () from libmpi\n\
            #2  0x00005510 in ?? ()\n#3  0x00005530 in main (argc=1) at a.c:9\n";
        assert_eq!(read(eu_stack), ["main", "?", "MPI_Barrier"]);
        assert_eq!(read(gdb), read(eu_stack));
        assert_eq!(
            read("#0  0x1 __GI___libc_read (fd=0)\n#1  0x2 ns::load(int)\n"),
            ["ns::load(int)", "read"]
        );
    }
}
