# Written by `eachturn sync`. Commit it, and do not edit it.
# To change an entry, declare one of the same name in the template.
JobsRole:
  Type: AWS::IAM::Role
  Properties:
    AssumeRolePolicyDocument:
      Version: '2012-10-17'
      Statement:
        - Effect: Allow
          Principal:
            Service: lambda.amazonaws.com
          Action: sts:AssumeRole
    Policies:
      - PolicyName: eachturn
        PolicyDocument:
          Version: '2012-10-17'
          Statement:
            - Sid: Logs
              Effect: Allow
              Action:
                - logs:CreateLogStream
                - logs:PutLogEvents
              Resource:
                - Fn::GetAtt:
                    - JobsLogGroup
                    - Arn
            - Sid: Runs
              Effect: Allow
              Action:
                - dynamodb:GetItem
                - dynamodb:BatchGetItem
                - dynamodb:PutItem
                - dynamodb:Query
                - dynamodb:Scan
              Resource:
                - Fn::GetAtt:
                    - RunsTable
                    - Arn
                - Fn::Sub: ${RunsTable.Arn}/index/by-due
            - Sid: Log
              Effect: Allow
              Action:
                - dynamodb:GetItem
                - dynamodb:BatchGetItem
                - dynamodb:PutItem
                - dynamodb:UpdateItem
                - dynamodb:DeleteItem
                - dynamodb:Query
                - dynamodb:Scan
                - dynamodb:BatchWriteItem
              Resource:
                - Fn::GetAtt:
                    - LogTable
                    - Arn
                - Fn::Sub: ${LogTable.Arn}/index/by-run
            - Sid: Nudges
              Effect: Allow
              Action:
                - sqs:SendMessage
                - sqs:ReceiveMessage
                - sqs:DeleteMessage
                - sqs:GetQueueAttributes
              Resource:
                Fn::GetAtt:
                  - TurnQueue
                  - Arn
            - Sid: DeadLetters
              Effect: Allow
              Action: sqs:SendMessage
              Resource:
                Fn::GetAtt:
                  - DeadLetterQueue
                  - Arn
            - Sid: Notices
              Effect: Allow
              Action: ses:SendEmail
              Resource:
                - Fn::Sub: arn:${AWS::Partition}:ses:${AWS::Region}:${AWS::AccountId}:identity/*
                - Fn::Sub: arn:${AWS::Partition}:ses:${AWS::Region}:${AWS::AccountId}:configuration-set/${ConfigurationSet}
              Condition:
                StringEquals:
                  ses:FromAddress:
                    Ref: NoticeSender
            - Sid: RunEvents
              Effect: Allow
              Action: events:PutEvents
              Resource:
                Fn::Sub: arn:${AWS::Partition}:events:${AWS::Region}:${AWS::AccountId}:event-bus/default
            - Sid: ReadSchedules
              Effect: Allow
              Action: scheduler:GetSchedule
              Resource:
                Fn::Sub: arn:${AWS::Partition}:scheduler:${AWS::Region}:${AWS::AccountId}:schedule/${ScheduleGroup}/*
            - Sid: ListSchedulesAndQuota
              Effect: Allow
              Action:
                - scheduler:ListSchedules
                - ses:GetAccount
              Resource: '*'
      - PolicyName: app
        PolicyDocument:
          Version: '2012-10-17'
          Statement:
            - Sid: Tables
              Effect: Allow
              Action:
                - dynamodb:DescribeTable
                - dynamodb:GetItem
                - dynamodb:BatchGetItem
                - dynamodb:Query
                - dynamodb:Scan
                - dynamodb:PutItem
                - dynamodb:UpdateItem
                - dynamodb:DeleteItem
              Resource:
                - Fn::GetAtt:
                    - InvoicesTable
                    - Arn
                - Fn::GetAtt:
                    - VendorsTable
                    - Arn
                - Fn::GetAtt:
                    - PaymentsTable
                    - Arn
                - Fn::GetAtt:
                    - OrdersTable
                    - Arn
                - Fn::GetAtt:
                    - ChargesTable
                    - Arn
                - Fn::GetAtt:
                    - ProductsTable
                    - Arn
                - Fn::GetAtt:
                    - SubscriptionsTable
                    - Arn
            - Sid: Indexes
              Effect: Allow
              Action:
                - dynamodb:Query
                - dynamodb:Scan
              Resource:
                - Fn::Sub: ${InvoicesTable.Arn}/index/*
                - Fn::Sub: ${VendorsTable.Arn}/index/*
                - Fn::Sub: ${PaymentsTable.Arn}/index/*
                - Fn::Sub: ${OrdersTable.Arn}/index/*
                - Fn::Sub: ${ChargesTable.Arn}/index/*
                - Fn::Sub: ${ProductsTable.Arn}/index/*
                - Fn::Sub: ${SubscriptionsTable.Arn}/index/*
            - Sid: Email
              Effect: Allow
              Action:
                - ses:SendEmail
                - ses:SendRawEmail
              Resource:
                - Fn::Sub: arn:${AWS::Partition}:ses:${AWS::Region}:${AWS::AccountId}:identity/*
                - Fn::Sub: arn:${AWS::Partition}:ses:${AWS::Region}:${AWS::AccountId}:configuration-set/${ConfigurationSet}
              Condition:
                StringEquals:
                  ses:FromAddress:
                    - Ref: BillingSender
            - Sid: Secrets
              Effect: Allow
              Action:
                - secretsmanager:GetSecretValue
              Resource:
                - Fn::Sub: arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:${StripeSecretId}-??????
                - Fn::Sub: arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:invoicing/twilio-??????
                - Fn::Sub: arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:invoicing/slack-??????
                - Fn::Sub: arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:invoicing/webhooks-??????
JobsFunctionEventInvokeConfig:
  Type: AWS::Lambda::EventInvokeConfig
  Properties:
    FunctionName:
      Ref: JobsFunction
    Qualifier: $LATEST
    DestinationConfig:
      OnFailure:
        Destination:
          Fn::GetAtt:
            - DeadLetterQueue
            - Arn
JobsFunctionNudges:
  Type: AWS::Lambda::EventSourceMapping
  Properties:
    FunctionName:
      Ref: JobsFunction
    EventSourceArn:
      Fn::GetAtt:
        - TurnQueue
        - Arn
    BatchSize: 1
    FunctionResponseTypes:
      - ReportBatchItemFailures
    ScalingConfig:
      MaximumConcurrency:
        Ref: MaximumConcurrency
JobsFunctionEmailEvents:
  Type: AWS::Events::Rule
  Properties:
    EventPattern:
      source:
        - aws.ses
      detail:
        mail:
          tags:
            ses:configuration-set:
              - Ref: ConfigurationSet
    Targets:
      - Id: JobsFunctionEmailEventsLambdaTarget
        Arn:
          Fn::GetAtt:
            - JobsFunction
            - Arn
JobsFunctionEmailEventsPermission:
  Type: AWS::Lambda::Permission
  Properties:
    FunctionName:
      Ref: JobsFunction
    Action: lambda:InvokeFunction
    Principal: events.amazonaws.com
    SourceArn:
      Fn::GetAtt:
        - JobsFunctionEmailEvents
        - Arn
JobsFunctionSweep:
  Type: AWS::Scheduler::Schedule
  Properties:
    ScheduleExpression: rate(1 minute)
    FlexibleTimeWindow:
      Mode: 'OFF'
    State: ENABLED
    Target:
      Arn:
        Fn::GetAtt:
          - JobsFunction
          - Arn
      RoleArn:
        Fn::GetAtt:
          - JobsFunctionSweepRole
          - Arn
      Input: '{"action": "sweep"}'
JobsFunctionSweepRole:
  Type: AWS::IAM::Role
  Properties:
    AssumeRolePolicyDocument:
      Version: '2012-10-17'
      Statement:
        - Effect: Allow
          Principal:
            Service: scheduler.amazonaws.com
          Action: sts:AssumeRole
    Policies:
      - PolicyName: JobsFunctionSweepLambdaPolicy
        PolicyDocument:
          Version: '2012-10-17'
          Statement:
            - Effect: Allow
              Action: lambda:InvokeFunction
              Resource:
                Fn::GetAtt:
                  - JobsFunction
                  - Arn
ScheduleGroup:
  Type: AWS::Scheduler::ScheduleGroup
SchedulerRole:
  Type: AWS::IAM::Role
  Properties:
    AssumeRolePolicyDocument:
      Version: '2012-10-17'
      Statement:
        - Effect: Allow
          Principal:
            Service: scheduler.amazonaws.com
          Action: sts:AssumeRole
          Condition:
            StringEquals:
              aws:SourceAccount:
                Ref: AWS::AccountId
              aws:SourceArn:
                Fn::GetAtt:
                  - ScheduleGroup
                  - Arn
    Policies:
      - PolicyName: fire
        PolicyDocument:
          Version: '2012-10-17'
          Statement:
            - Effect: Allow
              Action: lambda:InvokeFunction
              Resource:
                Fn::GetAtt:
                  - JobsFunction
                  - Arn
ReaderPolicy:
  Type: AWS::IAM::ManagedPolicy
  Properties:
    Description: Read the runs and schedules of an eachturn stack.
    PolicyDocument:
      Version: '2012-10-17'
      Statement:
        - Sid: Stack
          Effect: Allow
          Action: cloudformation:DescribeStacks
          Resource:
            Fn::Sub: arn:${AWS::Partition}:cloudformation:${AWS::Region}:${AWS::AccountId}:stack/${AWS::StackName}/*
        - Sid: Runs
          Effect: Allow
          Action:
            - dynamodb:GetItem
            - dynamodb:BatchGetItem
            - dynamodb:Query
          Resource:
            - Fn::GetAtt:
                - RunsTable
                - Arn
            - Fn::Sub: ${RunsTable.Arn}/index/by-due
            - Fn::GetAtt:
                - LogTable
                - Arn
            - Fn::Sub: ${LogTable.Arn}/index/by-run
        - Sid: ReadSchedules
          Effect: Allow
          Action: scheduler:GetSchedule
          Resource:
            Fn::Sub: arn:${AWS::Partition}:scheduler:${AWS::Region}:${AWS::AccountId}:schedule/${ScheduleGroup}/*
        - Sid: ListSchedulesAndQuota
          Effect: Allow
          Action:
            - scheduler:ListSchedules
            - ses:GetAccount
          Resource: '*'
        - Sid: ReadLogs
          Effect: Allow
          Action: logs:FilterLogEvents
          Resource:
            Fn::Sub: arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:${JobsLogGroup}:*
OperatorPolicy:
  Type: AWS::IAM::ManagedPolicy
  Properties:
    Description: Read, start and change the runs and schedules of an eachturn stack.
    PolicyDocument:
      Version: '2012-10-17'
      Statement:
        - Sid: Stack
          Effect: Allow
          Action: cloudformation:DescribeStacks
          Resource:
            Fn::Sub: arn:${AWS::Partition}:cloudformation:${AWS::Region}:${AWS::AccountId}:stack/${AWS::StackName}/*
        - Sid: Runs
          Effect: Allow
          Action:
            - dynamodb:GetItem
            - dynamodb:BatchGetItem
            - dynamodb:Query
          Resource:
            - Fn::GetAtt:
                - RunsTable
                - Arn
            - Fn::Sub: ${RunsTable.Arn}/index/by-due
            - Fn::GetAtt:
                - LogTable
                - Arn
            - Fn::Sub: ${LogTable.Arn}/index/by-run
        - Sid: ReadSchedules
          Effect: Allow
          Action: scheduler:GetSchedule
          Resource:
            Fn::Sub: arn:${AWS::Partition}:scheduler:${AWS::Region}:${AWS::AccountId}:schedule/${ScheduleGroup}/*
        - Sid: ListSchedulesAndQuota
          Effect: Allow
          Action:
            - scheduler:ListSchedules
            - ses:GetAccount
          Resource: '*'
        - Sid: ReadLogs
          Effect: Allow
          Action: logs:FilterLogEvents
          Resource:
            Fn::Sub: arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:${JobsLogGroup}:*
        - Sid: Invoke
          Effect: Allow
          Action: lambda:InvokeFunction
          Resource:
            Fn::GetAtt:
              - JobsFunction
              - Arn
        - Sid: ChangeSchedules
          Effect: Allow
          Action:
            - scheduler:CreateSchedule
            - scheduler:UpdateSchedule
            - scheduler:DeleteSchedule
          Resource:
            Fn::Sub: arn:${AWS::Partition}:scheduler:${AWS::Region}:${AWS::AccountId}:schedule/${ScheduleGroup}/*
        - Sid: PassSchedulerRole
          Effect: Allow
          Action: iam:PassRole
          Resource:
            Fn::GetAtt:
              - SchedulerRole
              - Arn
          Condition:
            StringEquals:
              iam:PassedToService: scheduler.amazonaws.com
JobsLogGroup:
  Type: AWS::Logs::LogGroup
  Properties:
    LogGroupName:
      Fn::Sub: /aws/lambda/${AWS::StackName}-jobs
    RetentionInDays: 90
RunsTable:
  Type: AWS::DynamoDB::Table
  DeletionPolicy: RetainExceptOnCreate
  UpdateReplacePolicy: Retain
  Properties:
    BillingMode: PAY_PER_REQUEST
    PointInTimeRecoverySpecification:
      PointInTimeRecoveryEnabled: true
    AttributeDefinitions:
      - AttributeName: job
        AttributeType: S
      - AttributeName: run
        AttributeType: S
      - AttributeName: watch
        AttributeType: S
      - AttributeName: watch_at
        AttributeType: S
    KeySchema:
      - AttributeName: job
        KeyType: HASH
      - AttributeName: run
        KeyType: RANGE
    GlobalSecondaryIndexes:
      - IndexName: by-due
        KeySchema:
          - AttributeName: watch
            KeyType: HASH
          - AttributeName: watch_at
            KeyType: RANGE
        Projection:
          ProjectionType: KEYS_ONLY
LogTable:
  Type: AWS::DynamoDB::Table
  DeletionPolicy: RetainExceptOnCreate
  UpdateReplacePolicy: Retain
  Properties:
    BillingMode: PAY_PER_REQUEST
    PointInTimeRecoverySpecification:
      PointInTimeRecoveryEnabled: true
    TimeToLiveSpecification:
      AttributeName: expires
      Enabled: true
    AttributeDefinitions:
      - AttributeName: pk
        AttributeType: S
      - AttributeName: sk
        AttributeType: S
      - AttributeName: list_pk
        AttributeType: S
      - AttributeName: list_sk
        AttributeType: S
    KeySchema:
      - AttributeName: pk
        KeyType: HASH
      - AttributeName: sk
        KeyType: RANGE
    GlobalSecondaryIndexes:
      - IndexName: by-run
        KeySchema:
          - AttributeName: list_pk
            KeyType: HASH
          - AttributeName: list_sk
            KeyType: RANGE
        Projection:
          ProjectionType: ALL
TurnQueue:
  Type: AWS::SQS::Queue
  Properties:
    VisibilityTimeout: 960
    SqsManagedSseEnabled: true
    RedrivePolicy:
      deadLetterTargetArn:
        Fn::GetAtt:
          - DeadLetterQueue
          - Arn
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
    ConfigurationSetName:
      Ref: ConfigurationSet
    EventDestination:
      Enabled: true
      MatchingEventTypes:
        - send
        - reject
        - bounce
        - complaint
      EventBridgeDestination:
        EventBusArn:
          Fn::Sub: arn:${AWS::Partition}:events:${AWS::Region}:${AWS::AccountId}:event-bus/default
AlarmTopic:
  Type: AWS::SNS::Topic
  Properties:
    Subscription:
      - Protocol: email
        Endpoint:
          Ref: OwnerEmail
StoppedRunAlarm:
  Type: AWS::CloudWatch::Alarm
  Properties:
    AlarmDescription:
      Fn::Sub: A run has stopped or is stuck, or a firing was missed. To find it, run eachturn jobs --stack ${AWS::StackName}
    Namespace: eachturn
    MetricName: RunsStopped
    Dimensions:
      - Name: service
        Value: eachturn
      - Name: stack
        Value:
          Ref: AWS::StackName
    Statistic: Sum
    Period: 60
    EvaluationPeriods: 1
    ComparisonOperator: GreaterThanThreshold
    Threshold: 0
    TreatMissingData: notBreaching
    AlarmActions:
      - Ref: AlarmTopic
DeadLettersAlarm:
  Type: AWS::CloudWatch::Alarm
  Properties:
    AlarmDescription:
      Fn::Sub: The function kept failing on an event. Read it in the queue ${DeadLetterQueue.QueueName}, then delete it.
    Namespace: AWS/SQS
    MetricName: ApproximateNumberOfMessagesVisible
    Dimensions:
      - Name: QueueName
        Value:
          Fn::GetAtt:
            - DeadLetterQueue
            - QueueName
    Statistic: Maximum
    Period: 300
    EvaluationPeriods: 1
    ComparisonOperator: GreaterThanThreshold
    Threshold: 0
    TreatMissingData: notBreaching
    AlarmActions:
      - Ref: AlarmTopic
SilentSweepAlarm:
  Type: AWS::CloudWatch::Alarm
  Properties:
    AlarmDescription:
      Fn::Sub: No sweep has finished for ten minutes, so a crashed run would not recover. Read the log group ${JobsLogGroup}
    Namespace: eachturn
    MetricName: Sweeps
    Dimensions:
      - Name: service
        Value: eachturn
      - Name: stack
        Value:
          Ref: AWS::StackName
    Statistic: Sum
    Period: 300
    EvaluationPeriods: 2
    ComparisonOperator: LessThanThreshold
    Threshold: 1
    TreatMissingData: breaching
    AlarmActions:
      - Ref: AlarmTopic
    OKActions:
      - Ref: AlarmTopic
Dashboard:
  Type: AWS::CloudWatch::Dashboard
  Properties:
    DashboardName:
      Fn::Sub: ${AWS::StackName}-${AWS::Region}
    DashboardBody:
      Fn::Sub: |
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
BillOrdersScheduleEC2EF6:
  Type: AWS::Scheduler::Schedule
  Properties:
    Name:
      Fn::Join:
        - ..
        - - bill_orders
          - Fn::Select:
              - 0
              - Fn::Split:
                  - '-'
                  - Fn::Select:
                      - 2
                      - Fn::Split:
                          - /
                          - Ref: AWS::StackId
    GroupName:
      Ref: ScheduleGroup
    Description: Declared in the job's code.
    ScheduleExpression: cron(0 6 * * ? *)
    ScheduleExpressionTimezone: UTC
    FlexibleTimeWindow:
      Mode: 'OFF'
    State:
      Fn::If:
        - StageIsProductionAB8E18
        - ENABLED
        - DISABLED
    Target:
      Arn:
        Fn::GetAtt:
          - JobsFunction
          - Arn
      RoleArn:
        Fn::GetAtt:
          - SchedulerRole
          - Arn
      Input: '{"action": "fire", "job": "bill_orders", "scheduled_time": "<aws.scheduler.scheduled-time>"}'
RemindOverdueScheduleD62E88:
  Type: AWS::Scheduler::Schedule
  Properties:
    Name:
      Fn::Join:
        - ..
        - - remind_overdue
          - Fn::Select:
              - 0
              - Fn::Split:
                  - '-'
                  - Fn::Select:
                      - 2
                      - Fn::Split:
                          - /
                          - Ref: AWS::StackId
    GroupName:
      Ref: ScheduleGroup
    Description: Declared in the job's code.
    ScheduleExpression: cron(0 9 ? * MON *)
    ScheduleExpressionTimezone: UTC
    FlexibleTimeWindow:
      Mode: 'OFF'
    State:
      Fn::If:
        - StageIsProductionAB8E18
        - ENABLED
        - DISABLED
    Target:
      Arn:
        Fn::GetAtt:
          - JobsFunction
          - Arn
      RoleArn:
        Fn::GetAtt:
          - SchedulerRole
          - Arn
      Input: '{"action": "fire", "job": "remind_overdue", "scheduled_time": "<aws.scheduler.scheduled-time>"}'
SendRemittancesScheduleC9F1B9:
  Type: AWS::Scheduler::Schedule
  Properties:
    Name:
      Fn::Join:
        - ..
        - - send_remittances
          - Fn::Select:
              - 0
              - Fn::Split:
                  - '-'
                  - Fn::Select:
                      - 2
                      - Fn::Split:
                          - /
                          - Ref: AWS::StackId
    GroupName:
      Ref: ScheduleGroup
    Description: Declared in the job's code.
    ScheduleExpression: cron(0 17 ? * MON-FRI *)
    ScheduleExpressionTimezone: UTC
    FlexibleTimeWindow:
      Mode: 'OFF'
    State:
      Fn::If:
        - StageIsProductionAB8E18
        - ENABLED
        - DISABLED
    Target:
      Arn:
        Fn::GetAtt:
          - JobsFunction
          - Arn
      RoleArn:
        Fn::GetAtt:
          - SchedulerRole
          - Arn
      Input: '{"action": "fire", "job": "send_remittances", "scheduled_time": "<aws.scheduler.scheduled-time>"}'
SuspendSubscriptionsSchedule1D4BCF:
  Type: AWS::Scheduler::Schedule
  Properties:
    Name:
      Fn::Join:
        - ..
        - - suspend_subscriptions
          - Fn::Select:
              - 0
              - Fn::Split:
                  - '-'
                  - Fn::Select:
                      - 2
                      - Fn::Split:
                          - /
                          - Ref: AWS::StackId
    GroupName:
      Ref: ScheduleGroup
    Description: Declared in the job's code.
    ScheduleExpression: cron(0 10 * * ? *)
    ScheduleExpressionTimezone: UTC
    FlexibleTimeWindow:
      Mode: 'OFF'
    State:
      Fn::If:
        - StageIsProductionAB8E18
        - ENABLED
        - DISABLED
    Target:
      Arn:
        Fn::GetAtt:
          - JobsFunction
          - Arn
      RoleArn:
        Fn::GetAtt:
          - SchedulerRole
          - Arn
      Input: '{"action": "fire", "job": "suspend_subscriptions", "scheduled_time": "<aws.scheduler.scheduled-time>"}'
