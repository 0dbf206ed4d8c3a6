//! Runs a job again without Emelex.

use crate::{Job, quote};

impl Job {
    /// Shell lines that run the job again from the workspace, with its script saved at `script`, and
    /// wait for it. They find the workspace in `$root`, and use `sbatch` if `$use_slurm` is set.
    pub fn rerun(&self, script: &str) -> Option<String> {
        let request = self.request.as_ref()?;
        let id = self.slurm_id().map_or(self.id.to_string(), |id| id.to_string());
        let log = request.log_pattern(self.id).replace("%A", &id);
        let errors = request.error_pattern().map(|pattern| pattern.replace("%A", &id));
        let rooted = |path: &str| {
            format!("{}{}", if path.starts_with('/') { "" } else { "\"$root\"/" }, quote(path))
        };
        let indexed = |path: &str| {
            let mut pieces = path.split("%a");
            let first = rooted(pieces.next().unwrap_or_default());
            pieces.fold(first, |word, piece| format!("{word}\"$index\"{}", quote(piece)))
        };
        let words =
            |words: Vec<String>| words.iter().map(|word| quote(word) + " ").collect::<String>();
        let directory = rooted(&request.directory.to_string_lossy());
        let (script, arguments) = (rooted(script), words(request.arguments.clone()));
        let exports = words(request.exports().map(Into::into).collect());
        let indices = if self.indices().is_empty() {
            "''".into()
        } else {
            words(self.indices().iter().map(u32::to_string).collect())
        };
        let here = format!(
            "for index in {indices}; do\n    (cd {directory} && env ${{index:+SLURM_ARRAY_TASK_ID=$index}} {exports}{script} {arguments}>{} 2>{})\ndone",
            indexed(&log),
            errors.as_deref().map_or("&1".into(), indexed),
        );
        let prepare = format!("mkdir -p {directory} \"$(dirname {})\"", rooted(&log));
        Some(if self.is_batch() {
            let options = words(request.rerun_options());
            let (log, errors) = (rooted(&log), rooted(errors.as_ref().unwrap_or(&log)));
            let submit = format!(
                "env {exports}sbatch --wait {options}--chdir={directory} --output={log} --error={errors} {script} {arguments}"
            );
            format!("{prepare}\nif [ -n \"$use_slurm\" ]; then\n{submit}\nelse\n{here}\nfi")
        } else {
            format!("{prepare}\n{here}")
        })
    }
}
