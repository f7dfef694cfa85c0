# What every app needs. `eachturn sync` adds what follows from the app, and leaves out what the template declares.
# A deployed stack knows each resource by its logical id, so never rename one.
# `!Ref JobsTarget` stands for the function's ARN, or for its alias's if it publishes one.

Variables:
  EACHTURN_STACK: !Ref AWS::StackName
  EACHTURN_OWNER_EMAIL: !Ref OwnerEmail
  EACHTURN_NOTICE_SENDER: !Ref NoticeSender
  EACHTURN_RUNS_TABLE: !Ref RunsTable
  EACHTURN_LOG_TABLE: !Ref LogTable
  EACHTURN_QUEUE_URL: !Ref TurnQueue
  EACHTURN_CONFIGURATION_SET: !Ref ConfigurationSet
  EACHTURN_SES_SEND_RATE: !Ref SesSendRate
  EACHTURN_TURNS_PER_DAY: !Ref TurnsPerDay
  EACHTURN_EVENT_BUS: default
  EACHTURN_SCHEDULE_GROUP: !Ref ScheduleGroup

Grants:
  - Sid: Runs
    Effect: Allow
    Action: [dynamodb:GetItem, dynamodb:BatchGetItem, dynamodb:PutItem, dynamodb:Query, dynamodb:Scan]
    Resource:
      - !GetAtt RunsTable.Arn
      - !Sub ${RunsTable.Arn}/index/by-due
  - Sid: Log
    Effect: Allow
    Action: [dynamodb:GetItem, dynamodb:BatchGetItem, dynamodb:PutItem, dynamodb:UpdateItem, dynamodb:DeleteItem, dynamodb:Query, dynamodb:Scan, dynamodb:BatchWriteItem]
    Resource:
      - !GetAtt LogTable.Arn
      - !Sub ${LogTable.Arn}/index/by-run
  - Sid: Nudges
    Effect: Allow
    Action: [sqs:SendMessage, sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
    Resource: !GetAtt TurnQueue.Arn
  - Sid: DeadLetters
    Effect: Allow
    Action: sqs:SendMessage
    Resource: !GetAtt DeadLetterQueue.Arn
  # The verified identity may be the address or any domain above it, so the condition does the narrowing.
  - Sid: Notices
    Effect: Allow
    Action: ses:SendEmail
    Resource:
      - !Sub arn:${AWS::Partition}:ses:${AWS::Region}:${AWS::AccountId}:identity/*
      - !Sub arn:${AWS::Partition}:ses:${AWS::Region}:${AWS::AccountId}:configuration-set/${ConfigurationSet}
    Condition:
      StringEquals:
        ses:FromAddress: !Ref NoticeSender
  - Sid: RunEvents
    Effect: Allow
    Action: events:PutEvents
    Resource: !Sub arn:${AWS::Partition}:events:${AWS::Region}:${AWS::AccountId}:event-bus/default
  # To notice a missed firing, and to say whether SES's quota will last. IAM cannot narrow the last two.
  - &schedules
    Sid: ReadSchedules
    Effect: Allow
    Action: scheduler:GetSchedule
    Resource: &group !Sub arn:${AWS::Partition}:scheduler:${AWS::Region}:${AWS::AccountId}:schedule/${ScheduleGroup}/*
  - &list
    Sid: ListSchedulesAndQuota
    Effect: Allow
    Action: [scheduler:ListSchedules, ses:GetAccount]
    Resource: "*"

Resources:
  # Written out because the role that SAM would make may read every queue and write every log group in the account.
  JobsRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: lambda.amazonaws.com}
            Action: sts:AssumeRole

  # These six have the ids that SAM gives a function's EventInvokeConfig and its Events named Nudges, EmailEvents and
  # Sweep, so that a stack which was deployed with those keeps them.
  JobsFunctionEventInvokeConfig:
    Type: AWS::Lambda::EventInvokeConfig
    Properties:
      FunctionName: !Ref JobsFunction
      Qualifier: $LATEST
      DestinationConfig:
        OnFailure: {Destination: !GetAtt DeadLetterQueue.Arn}

  # The triggers are plain resources, since `sam build` refuses an include among a function's properties. They have the
  # logical ids that SAM gives a function's Events, so that a stack which declared them there keeps its triggers.
  JobsFunctionNudges:
    Type: AWS::Lambda::EventSourceMapping
    Properties:
      FunctionName: !Ref JobsFunction
      EventSourceArn: !GetAtt TurnQueue.Arn
      BatchSize: 1
      FunctionResponseTypes: [ReportBatchItemFailures]
      ScalingConfig:
        MaximumConcurrency: !Ref MaximumConcurrency

  JobsFunctionEmailEvents:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.ses]
        detail:
          mail:
            tags:
              "ses:configuration-set": [!Ref ConfigurationSet]
      Targets:
        - {Id: JobsFunctionEmailEventsLambdaTarget, Arn: !Ref JobsTarget}

  JobsFunctionEmailEventsPermission:
    Type: AWS::Lambda::Permission
    Properties:
      FunctionName: !Ref JobsFunction
      Action: lambda:InvokeFunction
      Principal: events.amazonaws.com
      SourceArn: !GetAtt JobsFunctionEmailEvents.Arn

  # Outside the group, where whoever may change the jobs' schedules cannot turn it off.
  JobsFunctionSweep:
    Type: AWS::Scheduler::Schedule
    Properties:
      ScheduleExpression: rate(1 minute)
      FlexibleTimeWindow: {Mode: "OFF"}
      State: ENABLED
      Target:
        Arn: !Ref JobsTarget
        RoleArn: !GetAtt JobsFunctionSweepRole.Arn
        Input: '{"action": "sweep"}'

  JobsFunctionSweepRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: scheduler.amazonaws.com}
            Action: sts:AssumeRole
      Policies:
        - PolicyName: JobsFunctionSweepLambdaPolicy
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: lambda:InvokeFunction, Resource: !Ref JobsTarget}

  ScheduleGroup:
    Type: AWS::Scheduler::ScheduleGroup

  # Only the group's schedules may take this role, and it may only invoke the function.
  SchedulerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: scheduler.amazonaws.com}
            Action: sts:AssumeRole
            Condition:
              StringEquals:
                aws:SourceAccount: !Ref AWS::AccountId
                aws:SourceArn: !GetAtt ScheduleGroup.Arn
      Policies:
        - PolicyName: fire
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: lambda:InvokeFunction, Resource: !Ref JobsTarget}

  # A change of Description would replace a policy, which fails while someone has it attached.
  ReaderPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Read the runs and schedules of an eachturn stack.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - &stack
            Sid: Stack
            Effect: Allow
            Action: cloudformation:DescribeStacks
            Resource: !Sub arn:${AWS::Partition}:cloudformation:${AWS::Region}:${AWS::AccountId}:stack/${AWS::StackName}/*
          - &runs
            Sid: Runs
            Effect: Allow
            Action: [dynamodb:GetItem, dynamodb:BatchGetItem, dynamodb:Query]
            Resource:
              - !GetAtt RunsTable.Arn
              - !Sub ${RunsTable.Arn}/index/by-due
              - !GetAtt LogTable.Arn
              - !Sub ${LogTable.Arn}/index/by-run
          - *schedules
          - *list
          - &logs
            Sid: ReadLogs
            Effect: Allow
            Action: logs:FilterLogEvents
            Resource: !Sub arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:${JobsLogGroup}:*

  OperatorPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Read, start and change the runs and schedules of an eachturn stack.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - *stack
          - *runs
          - *schedules
          - *list
          - *logs
          - Sid: Invoke
            Effect: Allow
            Action: lambda:InvokeFunction
            Resource: !GetAtt JobsFunction.Arn
          - Sid: ChangeSchedules
            Effect: Allow
            Action: [scheduler:CreateSchedule, scheduler:UpdateSchedule, scheduler:DeleteSchedule]
            Resource: *group
          - Sid: PassSchedulerRole
            Effect: Allow
            Action: iam:PassRole
            Resource: !GetAtt SchedulerRole.Arn
            Condition:
              StringEquals:
                iam:PassedToService: scheduler.amazonaws.com

  # Named from the stack: a name made from the function's would be a dependency cycle.
  JobsLogGroup:
    Type: AWS::Logs::LogGroup
    Properties:
      LogGroupName: !Sub /aws/lambda/${AWS::StackName}-jobs
      RetentionInDays: 90

  # Each table outlives the stack. RetainExceptOnCreate still removes one whose own first deploy is rolled back.
  RunsTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      AttributeDefinitions:
        - {AttributeName: job, AttributeType: S}
        - {AttributeName: run, AttributeType: S}
        - {AttributeName: watch, AttributeType: S}
        - {AttributeName: watch_at, AttributeType: S}
      KeySchema: [{AttributeName: job, KeyType: HASH}, {AttributeName: run, KeyType: RANGE}]
      GlobalSecondaryIndexes:
        - IndexName: by-due
          KeySchema: [{AttributeName: watch, KeyType: HASH}, {AttributeName: watch_at, KeyType: RANGE}]
          Projection: {ProjectionType: KEYS_ONLY}

  LogTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      TimeToLiveSpecification: {AttributeName: expires, Enabled: true}
      AttributeDefinitions:
        - {AttributeName: pk, AttributeType: S}
        - {AttributeName: sk, AttributeType: S}
        - {AttributeName: list_pk, AttributeType: S}
        - {AttributeName: list_sk, AttributeType: S}
      KeySchema: [{AttributeName: pk, KeyType: HASH}, {AttributeName: sk, KeyType: RANGE}]
      GlobalSecondaryIndexes:
        - IndexName: by-run
          KeySchema: [{AttributeName: list_pk, KeyType: HASH}, {AttributeName: list_sk, KeyType: RANGE}]
          Projection: {ProjectionType: ALL}

  TurnQueue:
    Type: AWS::SQS::Queue
    Properties:
      # Lambda requires at least the function's timeout, so this is above the most that FunctionTimeout allows.
      VisibilityTimeout: 960
      SqsManagedSseEnabled: true
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt DeadLetterQueue.Arn
        maxReceiveCount: 5

  DeadLetterQueue:
    Type: AWS::SQS::Queue
    Properties:
      MessageRetentionPeriod: 1209600
      SqsManagedSseEnabled: true

  ConfigurationSet:
    Type: AWS::SES::ConfigurationSet

  ConfigurationSetEvents:
    Type: AWS::SES::ConfigurationSetEventDestination
    Properties:
      ConfigurationSetName: !Ref ConfigurationSet
      EventDestination:
        Enabled: true
        MatchingEventTypes: [send, reject, bounce, complaint]
        EventBridgeDestination:
          EventBusArn: !Sub arn:${AWS::Partition}:events:${AWS::Region}:${AWS::AccountId}:event-bus/default

  # Alarms go by SNS, so that the owner hears even when SES is what broke.
  AlarmTopic:
    Type: AWS::SNS::Topic
    Properties:
      Subscription:
        - {Protocol: email, Endpoint: !Ref OwnerEmail}

  StoppedRunAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: !Sub A run has stopped or is stuck, or a firing was missed. To find it, run eachturn jobs --stack ${AWS::StackName}
      Namespace: eachturn
      MetricName: RunsStopped
      Dimensions: [{Name: service, Value: eachturn}, {Name: stack, Value: !Ref AWS::StackName}]
      Statistic: Sum
      Period: 60
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  DeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: !Sub The function kept failing on an event. Read it in the queue ${DeadLetterQueue.QueueName}, then delete it.
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{Name: QueueName, Value: !GetAtt DeadLetterQueue.QueueName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

  # A sweep that does not run writes no metric, so here missing data is the alarm.
  SilentSweepAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: !Sub No sweep has finished for ten minutes, so a crashed run would not recover. Read the log group ${JobsLogGroup}
      Namespace: eachturn
      MetricName: Sweeps
      Dimensions: [{Name: service, Value: eachturn}, {Name: stack, Value: !Ref AWS::StackName}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 2
      ComparisonOperator: LessThanThreshold
      Threshold: 1
      TreatMissingData: breaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  Dashboard:
    Type: AWS::CloudWatch::Dashboard
    Properties:
      # Dashboards are named across all regions.
      DashboardName: !Sub ${AWS::StackName}-${AWS::Region}
      DashboardBody: !Sub |
        {"widgets": [
          {"type": "alarm", "width": 24, "height": 2, "properties": {"title": "Alarms", "alarms": [
            "${StoppedRunAlarm.Arn}", "${DeadLettersAlarm.Arn}", "${SilentSweepAlarm.Arn}"]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
           "title": "Rows done", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
            [{"id": "jobs", "label": "${!PROP('Dim.job')}", "expression":
              "SEARCH('{eachturn,job,service,stack} stack=\"${AWS::StackName}\" MetricName=\"RowsDone\"', 'Sum', 300)"}]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
           "title": "Rows failed", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
            [{"id": "jobs", "label": "${!PROP('Dim.job')}", "expression":
              "SEARCH('{eachturn,job,service,stack} stack=\"${AWS::StackName}\" MetricName=\"RowsFailed\"', 'Sum', 300)"}]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
           "title": "Stops and errors", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
            ["eachturn", "RunsStopped", "service", "eachturn", "stack", "${AWS::StackName}"],
            ["eachturn", "NoticesRefused", "service", "eachturn", "stack", "${AWS::StackName}"],
            ["eachturn", "SweepErrors", "service", "eachturn", "stack", "${AWS::StackName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
           "title": "Turns", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
            [{"id": "jobs", "label": "${!PROP('Dim.job')}", "expression":
              "SEARCH('{eachturn,job,service,stack} stack=\"${AWS::StackName}\" MetricName=\"Turns\"', 'Sum', 300)"}]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
           "title": "Turns failed", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
            [{"id": "jobs", "label": "${!PROP('Dim.job')}", "expression":
              "SEARCH('{eachturn,job,service,stack} stack=\"${AWS::StackName}\" MetricName=\"TurnsFailed\"', 'Sum', 300)"}]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
           "title": "Nudges waiting, and dead letters", "region": "${AWS::Region}", "stat": "Maximum", "period": 300, "metrics": [
            ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", "${TurnQueue.QueueName}"],
            ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", "${DeadLetterQueue.QueueName}"]]}}
        ]}

Outputs:
  FunctionName: {Value: !Ref JobsFunction}
  FunctionArn: {Value: !Ref JobsTarget}
  RunsTable: {Value: !Ref RunsTable}
  LogTable: {Value: !Ref LogTable}
  TurnQueueUrl: {Value: !Ref TurnQueue}
  DeadLetterQueueUrl: {Value: !Ref DeadLetterQueue}
  JobsLogGroupName: {Value: !Ref JobsLogGroup}
  AlarmTopic: {Value: !Ref AlarmTopic}
  Dashboard: {Value: !Ref Dashboard}
  ScheduleGroup: {Value: !Ref ScheduleGroup}
  SchedulerRoleArn: {Value: !GetAtt SchedulerRole.Arn}
  ReaderPolicyArn: {Value: !Ref ReaderPolicy}
  OperatorPolicyArn: {Value: !Ref OperatorPolicy}
