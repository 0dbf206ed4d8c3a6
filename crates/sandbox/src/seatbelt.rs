//! The rules as a Seatbelt profile, for macOS. Paths go in as parameters, never as profile text.

use std::ffi::OsString;

use crate::{Access, Sandbox};

/// In a profile, the last rule that matches wins.
const BASE: &str = r#"(version 1)
(allow default)
(deny file-write*)
(allow file-write* (subpath "/dev"))
(deny network-outbound (remote unix-socket))
(deny appleevent-send lsopen job-creation signal)
(allow signal (target same-sandbox))
(deny mach-lookup (global-name "com.apple.SecurityServer") (global-name "com.apple.pasteboard.1"))
"#;
/// MPI ranks find each other over loopback.
const NO_NETWORK: &str = r#"(deny network*)
(allow network-bind network-inbound (local ip "localhost:*"))
(allow network-outbound (remote ip "localhost:*"))
"#;
const NAME_SERVICE: &str = r#"(allow network-outbound (literal "/private/var/run/mDNSResponder"))
"#;
const TEMPORARY_FOLDER: &str = r#"(allow file-read* file-write* (subpath (param "TEMPORARY")))"#;
/// The temporary folder is only known once the command starts.
const START: &str = r#"TMPDIR=$(cd "${EMELEX_TMPDIR:?}" && pwd -P) && export TMPDIR &&
exec /usr/bin/sandbox-exec -D "TEMPORARY=$TMPDIR" "$@""#;

pub(crate) fn launcher(sandbox: &Sandbox) -> Vec<OsString> {
    let mut words = Vec::from(["/bin/sh", "-c", START, "sandbox"].map(OsString::from));
    let mut profile = [BASE, if sandbox.has_network { NAME_SERVICE } else { NO_NETWORK }].concat();
    for (number, (path, access)) in sandbox.rules.iter().enumerate() {
        let mut parameter = OsString::from(format!("P{number}="));
        parameter.push(path);
        words.extend(["-D".into(), parameter]);
        let (read, write) = match access {
            Access::Hidden => ("deny", "deny"),
            Access::ReadOnly => ("allow", "deny"),
            Access::Writable => ("allow", "allow"),
        };
        let place = format!(r#"(param "P{number}")"#);
        profile += &format!(
            "({read} file-read-data (subpath {place}))\n({write} file-write* (subpath {place}))\n\
            (deny file-write-unlink (literal {place}))\n"
        );
    }
    words.extend(["-p".into(), (profile + TEMPORARY_FOLDER).into(), "--".into()]);
    words
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::Mode;

    #[test]
    fn a_path_is_a_parameter_and_the_repository_follows_its_workspace() {
        let words = launcher(&Sandbox::new(Mode::WorkspaceWrite, Path::new("/odd\") name")));
        let words: Vec<_> = words.iter().map(|word| word.to_str().unwrap()).collect();
        let profile = words[words.len() - 2];
        let rule = |verdict: &str, path: &str| {
            let name = words.iter().find_map(|word| word.strip_suffix(path)).unwrap();
            profile.find(&format!("({verdict} file-write* (subpath (param \"{name}\")))")).unwrap()
        };
        assert!(!profile.contains("odd"));
        assert!(rule("allow", "=/odd\") name") < rule("deny", "=/odd\") name/.git"));
    }
}
