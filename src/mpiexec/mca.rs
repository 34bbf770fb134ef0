//! Handles Open MPI's MCA parameters. The MPI library reads them from variables such as
//! `OMPI_MCA_pml`. A few are meant for the launcher, and stand for one of its options.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use mpictl_common::text_file::FileError;

use super::parser::Line;
use super::variables::Change;
use super::{options, word_file};

/// The launcher's parameters, under the names of Open MPI 4 and 5, and the option that each stands
/// for. Its other parameters tune ssh and its own daemons, and so can change nothing here.
const LAUNCHER_PARAMETERS: &[(&str, &str)] = &[
    ("rmaps_base_mapping_policy", "map-by"),
    ("rmaps_default_mapping_policy", "map-by"),
    ("rmaps_base_ranking_policy", "rank-by"),
    ("rmaps_default_ranking_policy", "rank-by"),
    ("hwloc_base_binding_policy", "bind-to"),
    ("hwloc_default_binding_policy", "bind-to"),
    ("hwloc_base_report_bindings", "report-bindings"),
    ("hwloc_base_use_hwthreads_as_cpus", "use-hwthread-cpus"),
    ("hwloc_base_cpu_set", "cpu-set"),
    ("hwloc_default_cpu_list", "cpu-set"),
    ("rmaps_base_oversubscribe", "oversubscribe"),
    ("rmaps_base_no_oversubscribe", "nooversubscribe"),
    ("rmaps_base_no_schedule_local", "nolocal"),
    ("rmaps_base_display_map", "display-map"),
    ("rmaps_rank_file_path", "rankfile"),
    ("orte_rankfile", "rankfile"),
    ("orte_default_hostfile", "default-hostfile"),
    ("prte_default_hostfile", "default-hostfile"),
    ("orte_tag_output", "tag-output"),
    ("orte_timestamp_output", "timestamp-output"),
    ("orte_output_filename", "output-filename"),
    ("iof_base_redirect_app_stderr_to_stdout", "merge-stderr-to-stdout"),
    ("orte_enable_recovery", "enable-recovery"),
];

/// The parameter that lists variables as `-x` does, with `;` between them.
const VARIABLE_LIST: &str = "mca_base_env_list";

/// The parts of PMIx whose parameters `--mca` also sets, as it does in Open MPI 5.
const PMIX_FRAMEWORKS: &[&str] = &["gds", "psec", "ptl"];

/// An option that a parameter stands for.
pub struct Implied {
    pub parameter: &'static str,
    pub option: &'static str,
    pub value: OsString,
}

/// Returns the name of a parameter's variable. `project` is `OMPI` or `PMIX`.
pub fn variable(project: &str, name: &str) -> Result<String, String> {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.');
    if name.is_empty() || name.starts_with('-') || !name.chars().all(is_legal) {
        return Err(format!("{name:?} is not a parameter's name: write NAME VALUE, as in pml ob1"));
    }
    Ok(format!("{project}_MCA_{name}"))
}

/// Sets a parameter for all programs. `program` is the one before which it was written, if that
/// one's own value is to win.
pub fn set(
    line: &mut Line,
    name: &str,
    value: OsString,
    program: Option<usize>,
) -> Result<(), String> {
    set_for_launcher(line, name, &value)?;
    let variables = &mut line.all.variables;
    if PMIX_FRAMEWORKS.contains(&name.split('_').next().unwrap_or_default()) {
        variables.change(variable("PMIX", name)?, Change::Set(value.clone()), program);
    }
    variables.change(variable("OMPI", name)?, Change::Set(value), program);
    Ok(())
}

/// Acts on a parameter if it is meant for the launcher. It replaces an earlier value.
pub fn set_for_launcher(line: &mut Line, name: &str, value: &OsStr) -> Result<(), String> {
    variable("OMPI", name)?;
    if name == VARIABLE_LIST {
        let mut items = value.as_bytes().split(|byte| *byte == b';').filter(|it| !it.is_empty());
        return items.try_for_each(|item| line.all.variables.export(OsStr::from_bytes(item), None));
    }
    if let Some(&(parameter, option)) = LAUNCHER_PARAMETERS.iter().find(|(own, _)| *own == name) {
        line.implied.retain(|earlier| earlier.option != option);
        let is_switch = options::find(option).is_some_and(|row| row.values == 0);
        let is_off = ["0", "f", "false", "n", "no", "disabled"]
            .iter()
            .any(|off| value.eq_ignore_ascii_case(off));
        if !(value.is_empty() || is_switch && is_off) {
            line.implied.push(Implied { parameter, option, value: value.into() });
        }
    }
    Ok(())
}

/// Acts on the launcher's parameters in mpiexec's own environment, unless the line sets them.
pub fn read_environment(line: &mut Line) -> Result<(), String> {
    let on_line: Vec<_> = line.implied.iter().map(|implied| implied.option).collect();
    for (name, option) in LAUNCHER_PARAMETERS.iter().copied().chain([(VARIABLE_LIST, "x")]) {
        let inherited = |project| std::env::var_os(format!("{project}_MCA_{name}"));
        let is_set =
            line.all.variables.mentions(format!("OMPI_MCA_{name}")) || on_line.contains(&option);
        if let Some(value) = inherited("PRTE").or_else(|| inherited("OMPI")).filter(|_| !is_set) {
            set_for_launcher(line, name, &value)?;
        }
    }
    Ok(())
}

/// Reads a `--tune` file. A line is `NAME = VALUE`, or any number of `--mca NAME VALUE` and
/// `-x NAME[=VALUE]`. The environment wins over the file, and so does the command line, wherever
/// the file stands on it.
pub fn read_file(line: &mut Line, path: &Path) -> Result<(), String> {
    let mut file = Line::default();
    for (number, text) in word_file::read(path).map_err(|error| error.to_string())? {
        read_line(&mut file, &text)
            .map_err(|cause| FileError::at(path, number, cause).to_string())?;
    }
    line.all.variables.put_first(file.all.variables);
    line.implied.append(&mut file.implied);
    Ok(())
}

fn read_line(file: &mut Line, text: &str) -> Result<(), String> {
    const FORMS: &str = "write NAME = VALUE, --mca NAME VALUE or -x NAME[=VALUE]";
    let set = |file: &mut Line, name: &str, value| match std::env::var_os(variable("OMPI", name)?) {
        Some(_) => Ok(()),
        None => set(file, name, value, None),
    };
    if !text.starts_with('-') {
        let (name, value) = text.split_once('=').ok_or(FORMS)?;
        return set(file, name.trim(), word_file::split(value)?.join(" ").into());
    }
    let mut words = word_file::split(text)?.into_iter();
    while let Some(option) = words.next() {
        let mut value = || words.next().ok_or(FORMS);
        match option.trim_start_matches('-') {
            "mca" => set(file, &value()?, value()?.into())?,
            "x" => file.all.variables.export(value()?.as_ref(), None)?,
            _ => return Err(format!("{option}: {FORMS}")),
        }
    }
    Ok(())
}
