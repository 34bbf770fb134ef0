//! Tests `--archive` with archives that tar and zip themselves have made.

use super::shell;
use crate::rig::{Sandbox, assert_mentions};

/// This script makes what a packed conda environment has: links, modes and long names.
const ENVIRONMENT: &str = r#"mkdir -p env/bin env/lib/$(printf %0120d 0) env/share; cd env
    echo '#!/bin/sh
    cd "${0%/*}/.."; echo $(readlink bin/python lib/system) $(cat lib/*0/* share/*)
    stat -c %a bin/python3.12 lib/private share' > bin/python3.12
    chmod 755 bin/python3.12; ln -s python3.12 bin/python; ln -s /usr/lib lib/system
    echo long > lib/$(printf %0120d 0)/file; echo hard > lib/private; chmod 600 lib/private
    ln lib/private share/twin; chmod 755 share"#;

#[test]
fn an_environment_keeps_its_links_and_modes_in_every_format() {
    let sandbox = Sandbox::new();
    let pack =
        "tar cf ../e.tar .; tar czf ../e.tgz --format=pax *; zip -qry ../e.zip .; rm -r ../env";
    shell(&sandbox, &format!("{ENVIRONMENT}; {pack}"));
    let expected = "python3.12 /usr/lib long hard\n755\n600\n755\n";
    for archive in ["e.tar", "e.tgz", "e.zip"] {
        for words in [format!("{archive} bin/python"), format!("{archive}#env env/bin/python")] {
            assert_eq!(
                sandbox.client().run("--archive").words(&words).succeed(),
                expected,
                "{words}"
            );
        }
    }
    sandbox.assert_nothing_left();
}

#[test]
fn an_archive_cannot_write_outside_the_job_directory() {
    let sandbox = Sandbox::new();
    shell(
        &sandbox,
        r#"mkdir outside; ln -s "$PWD/outside" link; echo x > f; tar cf link.tar link
        tar cf through.tar --transform 's,^f,link/f,' link f; tar cf plain.tar f
        tar cPf up.tar --transform 's,^,../,' f; echo text > text.tar"#,
    );
    let client = sandbox.client();
    for (archive, cause) in
        [("through.tar", "outside"), ("up.tar", "outside"), ("text.tar", "not a tar")]
    {
        let outcome = client.run(&format!("--archive {archive} true")).finish();
        let ended = client.assert_failed(&outcome, 125, "staging");
        assert_mentions(ended.message(), &[archive, cause]);
        assert_eq!(ended.0["nodes"][0]["state"], "ERROR_FINISHED");
    }
    for second in ["--archive plain.tar#link", "--file f#link/f"] {
        let outcome = client.run("--archive link.tar").words(second).arg("true").finish();
        client.assert_failed(&outcome, 125, "staging");
    }
    assert_eq!(shell(&sandbox, "ls -A outside"), "");
}
