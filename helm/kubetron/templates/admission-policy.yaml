{{- /*
RBAC grants a verb on every object of a kind. These policies narrow the chart's own accounts to Kubetron's objects.
They go by the cluster's version and not its list of APIs, which `helm template` does not have.
*/}}
{{- if include "kubetron.hasAdmissionPolicy" . }}
{{- $name := include "kubetron.name" . }}
{{- $protected := include "kubetron.protectedNamespaces" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "kubetron.metadata" (list . "-own-objects") | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    # Whatever the accounts' roles may write. No other request costs the API server anything.
    resourceRules:
      {{- include "kubetron.writableResources" . | nindent 6 }}
  matchConditions:
    - name: is-kubetron
      expression: >-
        request.userInfo.username in [
        'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}-operator',
        'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}-uninstall']
  variables:
    - name: place
      expression: "has(request.namespace) ? request.namespace : ''"
    - name: resource
      expression: request.resource.group + '/' + request.resource.resource
    # Before and after, so that no object is made Kubetron's by labeling it.
    - name: versions
      expression: "[dyn(object), dyn(oldObject)].filter(each, each != null)"
    - name: isOfTheRelease
      expression: >-
        variables.resource + ' ' + variables.place + '/' + (has(request.name) ? request.name : '') in [
        {{- if (.Values.webhook).enabled }}
        '/secrets {{ .Release.Namespace }}/{{ $name }}-webhook',
        'admissionregistration.k8s.io/validatingwebhookconfigurations /{{ $name }}',
        {{- end }}
        'rbac.authorization.k8s.io/clusterroles /{{ $name }}-profile-reader',
        'coordination.k8s.io/leases {{ .Release.Namespace }}/{{ $name }}']
    - name: isOfARun
      expression: >-
        variables.resource == 'kubetron.dev/trainingrecipes' || variables.versions.all(each,
        variables.resource == '/events' ? each.involvedObject.?kind.orValue('') == 'TrainingRecipe' :
        each.metadata.?labels['app.kubernetes.io/managed-by'].orValue('') == 'kubetron')
  validations:
    - expression: variables.isOfTheRelease || !(variables.place in {{ $protected }})
      messageExpression: "'Kubetron may write nothing in the namespace ' + variables.place"
      reason: Forbidden
    - expression: variables.isOfTheRelease || (variables.isOfARun && variables.resource != 'coordination.k8s.io/leases')
      message: Kubetron may write only objects with the label app.kubernetes.io/managed-by=kubetron
      reason: Forbidden
    - expression: variables.resource != '/pods' || request.operation != 'CREATE' || request.dryRun
      message: Kubetron may create a pod only as a dry run
      reason: Forbidden
    - expression: >-
        variables.resource != 'rbac.authorization.k8s.io/clusterroles' || dyn(object).?rules.orValue(null) == null ||
        dyn(object).rules.all(rule, has(rule.resources) && rule.resources == ['trainingprofiles'])
      message: Kubetron may let tenants read profiles, and nothing else
      reason: Forbidden
    {{- if (.Values.webhook).enabled }}
    # With other rules, its webhook would be sent any object in the cluster, and could refuse it.
    - expression: >-
        variables.resource != 'admissionregistration.k8s.io/validatingwebhookconfigurations' ||
        dyn(object).webhooks.all(new, dyn(oldObject).webhooks.exists(old,
        new.name == old.name && new.rules == old.rules && new.failurePolicy == old.failurePolicy &&
        new.clientConfig.?service == old.clientConfig.?service))
      message: Kubetron may give its webhook a certificate, but no other rules or address
      reason: Forbidden
    {{- end }}
{{- include "kubetron.policyBinding" (list . "-own-objects") }}
---
# Unlike the webhook, this holds while the operator is away.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "kubetron.metadata" (list . "-recipes") | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [kubetron.dev], apiVersions: ["*"], resources: [trainingrecipes], operations: [CREATE, UPDATE]}
  validations:
    - expression: 'oldObject != null || !(request.namespace in {{ $protected }})'
      messageExpression: >-
        'Kubetron may write nothing in the namespace ' + request.namespace +
        ', so this would never run; apply it in another namespace'
      reason: Forbidden
    - expression: >-
        request.namespace != '{{ .Release.Namespace }}' || ['serviceAccountName', 'serviceAccount'].all(field,
        !(dyn(object).?spec.?podTemplate.?spec[?field].orValue('') in ['{{ $name }}-operator', '{{ $name }}-uninstall']) ||
        (oldObject != null && dyn(object).?spec.?podTemplate == dyn(oldObject).?spec.?podTemplate))
      message: "spec.podTemplate.spec.serviceAccountName: that account is Kubetron's own; name another, or leave it out"
      reason: Forbidden
{{- include "kubetron.policyBinding" (list . "-recipes") }}
{{- end }}
