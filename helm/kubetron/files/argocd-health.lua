-- Argo CD's health check for a TrainingRecipe. Argo CD runs Lua 5.1, without the string and math libraries.
-- Like a Job, a run is Healthy only once it has finished, so that a later sync wave finds its last checkpoint.

local BY_PHASE = { Succeeded = "Healthy", Failed = "Degraded", Suspended = "Suspended" }
-- These seldom pass unless somebody mends something.
local STUCK = { CannotFit = true, ContainerFailed = true, CreateFailed = true, ImagePullFailed = true }

local status = obj.status or {}
if status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "waiting for the operator to see this spec" }
end

for _, condition in ipairs(status.conditions or {}) do
  -- A run goes on through a refused edit, but it is not the run that Git describes.
  local is_refused = condition.type == "Validated" and condition.status == "False"
  if is_refused or (condition.type == "Running" and STUCK[condition.reason]) then
    return { status = "Degraded", message = condition.message }
  end
end

local message = status.message
if status.phase == "Running" and status.progress then
  message = message .. ": step " .. status.progress.step .. " of " .. status.progress.steps
end
return { status = BY_PHASE[status.phase] or "Progressing", message = message }
